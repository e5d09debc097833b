#include "cpu/runtime/instruction_set.h"

#include <vector>

namespace fused_rnn::cpu {
namespace {

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C too.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512 && __builtin_cpu_supports("avx512bf16")) sets.push_back({"avx512_bf16", avx512_bf16_kernels});
  if (avx512) sets.push_back({"avx512", avx512_kernels});
  if (avx2) sets.push_back({"avx2", avx2_kernels});
#endif
  sets.push_back({"portable", portable_kernels});
  return sets;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace fused_rnn::cpu
