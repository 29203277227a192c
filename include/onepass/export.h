#pragma once

/// Marks the public API. A shared build exports nothing else.
#if defined(ONEPASS_SHARED) && defined(__GNUC__)
#define ONEPASS_API __attribute__((visibility("default")))
#else
#define ONEPASS_API
#endif
