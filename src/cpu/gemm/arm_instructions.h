#pragma once

// Instructions of Arm's extensions, which kernels use once the processor is known to have them.
// They are assembled from their encodings. By name they would need an `.arch` directive, which
// stays in force, and takes from the rest of the file whatever else the compiler was told to
// assume.

/// The text of an asm statement whose operands 0, 1 and 2 are the vector registers d, n and m.
#define ONEPASS_ARM_ENCODED(opcode)                                                                \
  ".irp r,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n" \
  ".set .Lonepass_v\\r, \\r\n"                                                                     \
  ".endr\n"                                                                                        \
  ".inst " opcode " | .Lonepass_%0 | (.Lonepass_%1 << 5) | (.Lonepass_%2 << 16)"

/// sdot d.4s, n.16b, m.16b
#define ONEPASS_ARM_SDOT ONEPASS_ARM_ENCODED("0x4E809400")
/// smmla d.4s, n.16b, m.16b
#define ONEPASS_ARM_SMMLA ONEPASS_ARM_ENCODED("0x4E80A400")
