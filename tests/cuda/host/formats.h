// PTX's conversions and mma, as the ISA describes them.
#pragma once

#include <bit>

#include "core/problem.h"

namespace fused_rnn::cuda::host {

inline float float_of_bits(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t bits_of_float(float value) { return std::bit_cast<uint32_t>(value); }
inline float float_of_half(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline uint16_t round_to_half(float value) { return std::bit_cast<uint16_t>(_Float16(value)); }

// To nearest, ties to even.
inline uint16_t round_to_bfloat16(float value) {
  const uint32_t bits = bits_of_float(value);
  const uint32_t low = bits & 0xffff, high = bits >> 16;
  return value != value ? 0x7fff : high + (low > 0x8000 || (low == 0x8000 && high % 2));
}

// To nearest, ties away from zero.
inline float round_to_tf32(float value) {
  return value != value ? value : float_of_bits((bits_of_float(value) + 0x1000) & 0xffffe000);
}

// One lane's registers.
struct Fragments {
  DType type;
  uint32_t a[4], b[2];
  float* sums;
};
void multiply_fragments(void* const* lanes);

}  // namespace fused_rnn::cuda::host
