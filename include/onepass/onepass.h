#pragma once

// The whole public API.

#include "onepass/activation.h"
#include "onepass/attention.h"
#include "onepass/context.h"
#include "onepass/dtype.h"
#include "onepass/error.h"
#include "onepass/executor.h"
#include "onepass/group_norm.h"
#include "onepass/layout.h"
#include "onepass/linear.h"
#include "onepass/norm.h"
#include "onepass/quant.h"
#include "onepass/recurrent.h"
#include "onepass/rotary.h"
#include "onepass/shape.h"
#include "onepass/tensor.h"
