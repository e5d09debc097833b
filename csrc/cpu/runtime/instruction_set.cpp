#include "cpu/runtime/instruction_set.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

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
  const bool avx512_vnni = avx512 && __builtin_cpu_supports("avx512vnni");
  unsigned features = 0, unused;  // not every compiler has a name for AVX-VNNI
  const bool avx_vnni =
      avx2 && __get_cpuid_count(7, 1, &features, &unused, &unused, &unused) && features & 16;
  if (avx512_vnni && __builtin_cpu_supports("avx512bf16"))
    sets.push_back({"avx512_bf16", avx512_bf16_kernels, avx512_vnni_integers});
  if (avx512_vnni) sets.push_back({"avx512_vnni", avx512_kernels, avx512_vnni_integers});
  if (avx512) sets.push_back({"avx512", avx512_kernels, avx512_integers});
  if (avx_vnni) sets.push_back({"avx_vnni", avx2_kernels, avx_vnni_integers});
  if (avx2) sets.push_back({"avx2", avx2_kernels, avx2_integers});
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({"sdot", portable_kernels, sdot_integers});
#endif
  sets.push_back({"portable", portable_kernels, portable_integers});
  return sets;
}

}  // namespace

std::span<const InstructionSet> instruction_sets() {
  static const std::vector<InstructionSet> sets = detect();
  return sets;
}

}  // namespace fused_rnn::cpu
