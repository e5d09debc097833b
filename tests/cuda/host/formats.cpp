#include "formats.h"

#include "machine.h"

namespace fused_rnn::cuda::host {

// "Matrix Fragments for mma.m16n8k16 with floating point type", and those for m16n8k8 with .tf32.
void multiply_fragments(void* const* lanes) {
  const DType type = static_cast<const Fragments*>(lanes[0])->type;
  float a[16][16] = {}, b[16][8] = {};
  for (int lane = 0; lane < 32; ++lane) {
    const Fragments& own = *static_cast<const Fragments*>(lanes[lane]);
    const int group = lane >> 2, in_group = lane % 4;
    if (type == DType::float32) {
      const auto element = [](uint32_t bits) { return float_of_bits(bits & 0xffffe000); };
      for (int i = 0; i < 4; ++i)
        a[i == 0 || i == 2 ? group : group + 8][i < 2 ? in_group : in_group + 4] = element(own.a[i]);
      for (int i = 0; i < 2; ++i) b[i == 0 ? in_group : in_group + 4][group] = element(own.b[i]);
      continue;
    }
    const auto element = [&](const uint32_t* registers, int i) {
      const uint16_t bits = registers[i / 2] >> 16 * (i % 2);
      return type == DType::float16 ? float_of_half(bits) : float_of_bits(uint32_t(bits) << 16);
    };
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(own.a, i);
    }
    for (int i = 0; i < 4; ++i) b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(own.b, i);
  }
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < 4; ++i) {
      const int row = (lane >> 2) + (i < 2 ? 0 : 8), column = lane % 4 * 2 + (i & 1);
      float sum = 0;
      for (int k = 0; k < 16; ++k) sum += a[row][k] * b[k][column];
      static_cast<Fragments*>(lanes[lane])->sums[i] += sum;
    }
  }
  if (is_planted(Fault::wrong_sum)) static_cast<Fragments*>(lanes[0])->sums[0] += 0.25f;
}

}  // namespace fused_rnn::cuda::host
