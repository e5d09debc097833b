// The kernels around the time loop. kernels.h says what each does.
#include "cuda/kernels/instances.h"
#include "cuda/kernels/site.h"

namespace fused_rnn::cuda {
namespace {

constexpr int kWarps = kUtilityThreads / kWarpSize;

template <class Real>
FUSED_KERNEL(kUtilityThreads, 1)
void copy(FUSED_PARAMS(CopyParams) p) {
  const Copy& job = p.jobs[block_y()];
  const int64_t warp = index_in_grid() / kWarpSize, runs = ceil_div(job.padded_width, kCopyColumns);
  const int64_t line = warp / runs, time = line / job.rows, row = line - time * job.rows;
  if (time >= (job.times ? job.times : 1)) return;

  int64_t from = row * job.from.row_stride, to_row = row;
  bool present = bool(job.from);
  if (job.times) {
    const Moment moment = moment_at(p.timeline, int(job.first_time + time), job.first_token);
    const Site site = site_at(p.timeline, false, moment, int(row));
    if (!site.exists) return;
    from = site.index_in(job.from, 0);
    to_row = site.token;
    present = site.active;
  }
  const int first = int(warp - line * runs) * kCopyColumns + thread_index() % kWarpSize;
  Real values[kCopyColumns / kWarpSize] = {};
  FUSED_UNROLL
  for (int i = 0; i < kCopyColumns / kWarpSize; ++i) {
    const int column = first + i * kWarpSize;
    if (!present || column >= job.width) continue;
    values[i] = load_any<Real>(job.from, from + column * job.from.unit_stride);
    if (job.mask) values[i] *= static_cast<const Real*>(job.mask)[row * job.width + column];
    if (job.to_tf32) values[i] = round_to_tf32(float(values[i]));
  }
  FUSED_UNROLL
  for (int i = 0; i < kCopyColumns / kWarpSize; ++i) {
    const int column = first + i * kWarpSize;
    if (column < job.padded_width) store_any(job.to, to_row * job.to.row_stride + column, values[i]);
  }
}

// Every kWarps-th of rows [row, end), with several loads in flight. A long sum in float32 would lose digits.
template <class T>
FUSED_DEVICE double sum_rows(const View& from, int column, int64_t row, int64_t end) {
  constexpr int kInFlight = 8;
  const T* data = static_cast<const T*>(from.data) + column;
  double sum = 0;
  FUSED_NO_UNROLL
  for (; row < end; row += kInFlight * kWarps) {
    T values[kInFlight];
    FUSED_UNROLL
    for (int i = 0; i < kInFlight; ++i) {
      values[i] = row + i * kWarps < end ? data[(row + i * kWarps) * from.row_stride] : T{};
    }
    FUSED_UNROLL
    for (int i = 0; i < kInFlight; i += 4) {
      sum += (widen(values[i]) + widen(values[i + 1])) + (widen(values[i + 2]) + widen(values[i + 3]));
    }
  }
  return sum;
}

// A block takes one part of the rows and a warp's width of columns.
template <class Real>
FUSED_KERNEL(kUtilityThreads, 1)
void column_sum(FUSED_PARAMS(ColumnSumParams) p) {
  const ColumnSum& job = p.jobs[block_y()];
  const int runs = int(ceil_div(job.width, kWarpSize)), part = block_x() / runs;
  if (part >= job.parts) return;
  const int warp = thread_index() / kWarpSize,
            column = block_x() % runs * kWarpSize + thread_index() % kWarpSize;
  const int64_t share = ceil_div(job.rows, job.parts), row = part * share + warp;
  const int64_t end = column < job.width ? smaller(job.rows, (part + 1) * share) : 0;

  double sum = job.from.dtype == DType::float16    ? sum_rows<Half>(job.from, column, row, end)
               : job.from.dtype == DType::bfloat16 ? sum_rows<BFloat16>(job.from, column, row, end)
                                                   : sum_rows<Real>(job.from, column, row, end);
  double* sums = shared_memory<double>();
  sums[thread_index()] = sum;
  sync_block();
  if (warp > 0 || column >= job.width) return;
  for (int other = 1; other < kWarps; ++other) sum += sums[other * kWarpSize + thread_index()];
  for (void* to : job.to) {
    if (!to) continue;
    Real& result = static_cast<Real*>(to)[int64_t(part) * job.width + column];
    result = Real(job.accumulate ? result + sum : sum);
  }
}

// The order is (member, warp, slab, panel, half, lane). Lane (g, q) covers piece q of the slab for units g
// and g + 8, two words of each per half, so that an operand piece read as it lies matches mma's B.
template <class Bits>
FUSED_KERNEL(kUtilityThreads, 1)
void pack(FUSED_PARAMS(PackParams) p) {
  constexpr int kPerWord = 4 / sizeof(Bits);
  const Tiling& tiling = p.tiling;
  const View& weights = p.weights[block_y()];
  if (index_in_grid() >= p.pieces) return;
  int rest = int(index_in_grid());
  const auto next_digit = [&](int base) {
    const int digit = rest % base;
    rest /= base;
    return digit;
  };
  const int quad_lane = next_digit(4), quad = next_digit(8), half = next_digit(2),
            panel = next_digit(p.panels);
  const int slab = next_digit(tiling.depth), group = next_digit(tiling.groups()),
            split = next_digit(tiling.splits);
  const int first_unit = rest * tiling.units() + group * kGroupUnits + quad;
  const int first_word = ((split * tiling.depth + slab) * kSlabPieces + quad_lane) * 4 + 2 * half;

  Piece piece{};
  FUSED_UNROLL
  for (int word = 0; word < 4; ++word) {
    FUSED_UNROLL
    for (int i = 0; i < kPerWord; ++i) {
      const int unit = first_unit + word % 2 * 8, k = (first_word + word / 2) * kPerWord + i;
      if (unit >= p.hidden || k >= p.hidden) continue;
      const bool forward = p.pass == Pass::forward;
      const int64_t index =
          (panel * p.hidden + (forward ? unit : k)) * weights.row_stride + (forward ? k : unit);
      piece.word[word] |= uint32_t(static_cast<const Bits*>(weights.data)[index]) << 16 * i;
    }
    if (kPerWord == 1 && tiling.tensor_cores) {
      piece.word[word] = bits_of_float(round_to_tf32(float_of_bits(piece.word[word])));
    }
  }
  p.packed[block_y() * p.pieces + index_in_grid()] = piece;
}

FUSED_KERNEL(kUtilityThreads, 1) void empty_mailboxes(FUSED_PARAMS(MailboxParams) p) {
  if (index_in_grid() >= p.pieces) return;
  const int piece = int(index_in_grid()) % (p.tiling.operand_row_bytes / kPieceBytes);
  const bool live =
      piece / (p.panels * kSlabPieces) * kSlabPieces + piece % kSlabPieces < p.tiling.live_pieces;
  p.mailboxes[index_in_grid()] = live ? Piece{{kEmpty, kEmpty, kEmpty, kEmpty}} : Piece{};
}

FUSED_KERNEL(kUtilityThreads, 1) void upload(FUSED_PARAMS(UploadParams) p) {
  if (index_in_grid() < p.count) p.to[index_in_grid()] = p.values[index_in_grid()];
}

FUSED_KERNEL(kUtilityThreads, 1) void check_lengths(FUSED_PARAMS(Sequence) sequence) {
  if (index_in_grid() >= sequence.batch) return;
  const int64_t length = sequence.lengths[index_in_grid()];
  FUSED_ASSERT(0 <= length && length <= sequence.steps, "lengths must lie between 0 and the number of steps");
}

}  // namespace

Kernel<CopyParams> copy_kernel(DType real) {
  return real == DType::float64 ? kernel_of(copy<double>) : kernel_of(copy<float>);
}
Kernel<ColumnSumParams> column_sum_kernel(DType real) {
  return real == DType::float64 ? kernel_of(column_sum<double>) : kernel_of(column_sum<float>);
}
Kernel<PackParams> pack_kernel(DType dtype) {
  return size_of(dtype) == 2 ? kernel_of(pack<uint16_t>) : kernel_of(pack<uint32_t>);
}
Kernel<MailboxParams> mailbox_kernel() { return kernel_of(empty_mailboxes); }
Kernel<UploadParams> upload_kernel() { return kernel_of(upload); }
Kernel<Sequence> length_check_kernel() { return kernel_of(check_lengths); }

}  // namespace fused_rnn::cuda
