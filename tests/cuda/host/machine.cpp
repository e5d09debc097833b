#include "machine.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>
#include <random>
#include <stdexcept>
#include <vector>

#include "fiber.h"

namespace fused_rnn::cuda::host {

const Position* position;

namespace {

constexpr int kIdleRoundsPerTick = 8, kIdleRoundsForDeadlock = 200 * kIdleRoundsPerTick;

// Threads wait here until `expected` of them have come.
struct Gate {
  int expected = 0, arrived = 0;
  unsigned openings = 0;
};

struct Warp {
  Gate gate{kWarpSize};
  void* arguments[kWarpSize];
};

struct Block {
  std::vector<Piece> shared;
  std::vector<Warp> warps;
  Gate gate;
};

struct Thread {
  Fiber fiber;
  Position position;
  Block* block;
  bool finished, polled;
  const Gate* waits_at;
  unsigned waits_for_more_than;
  std::vector<std::pair<Piece*, const Piece*>> copies;
};

// An mbarrier that expects one arrival in each phase.
struct Mbarrier {
  int32_t pending_bytes;
  uint16_t pending_arrivals, phases;

  void settle() {
    if (pending_bytes != 0 || pending_arrivals != 0) return;
    pending_arrivals = 1;
    ++phases;
  }
};
static_assert(sizeof(Mbarrier) == sizeof(uint64_t));

struct Message {
  void* to;
  Piece data;
  int bytes;
  Mbarrier* barrier;
  const Block* receiver;
};

// The blocks that run together: one, a cluster, or a cooperative grid.
struct Group {
  void (*entry)(const void*);
  const void* params;
  int architecture;
  std::vector<Block> blocks;
  Gate cluster_gate;
  std::vector<Message> in_flight;
  int unfinished = 0, ticks = 0;
  Fault planted = Fault::none;
  bool progressed = false;
  const char* fault = nullptr;
};

Group* group;
Thread* current;
std::deque<Thread> threads;  // kept between launches for their stacks
std::minstd_rand chance;

void open_if_full(Gate& gate) {
  if (gate.arrived == 0 || gate.arrived < gate.expected) return;
  gate.arrived = 0;
  ++gate.openings;
}

void pass(Gate& gate) {
  current->waits_at = &gate;
  current->waits_for_more_than = gate.openings;
  ++gate.arrived;
  open_if_full(gate);
  current->fiber.suspend();
}

// A thread that has exited no longer counts at a block's barrier.
void thread_body() {
  for (;;) {
    group->entry(group->params);
    current->finished = true;
    --group->unfinished;
    --current->block->gate.expected;
    open_if_full(current->block->gate);
    current->fiber.suspend();
  }
}

void post(const Message& message) {
  if (!is_planted(Fault::lost_message)) return group->in_flight.push_back(message);
  group->planted = Fault::none;
}

void deliver_some(bool all) {
  std::vector<Message>& messages = group->in_flight;
  for (size_t count = all ? messages.size() : chance() % (messages.size() / 4 + 2);
       count && !messages.empty(); --count) {
    std::swap(messages[chance() % messages.size()], messages.back());
    const Message message = messages.back();
    messages.pop_back();
    std::memcpy(message.to, &message.data, message.bytes);
    group->progressed = true;
    if (!message.barrier) continue;
    if (message.receiver->gate.expected == 0) fault("a block exited before its data came");
    message.barrier->pending_bytes -= message.bytes;
    message.barrier->settle();
  }
}

void run_warp(int warp) {
  for (int lane = 0; lane < kWarpSize; ++lane) threads[warp * kWarpSize + lane].polled = false;
  for (bool ran = true; ran;) {
    ran = false;
    const int order = chance() % kWarpSize;
    for (int lane = 0; lane < kWarpSize; ++lane) {
      Thread& thread = threads[warp * kWarpSize + (lane ^ order)];
      const bool waits = thread.waits_at && thread.waits_at->openings == thread.waits_for_more_than;
      if (thread.finished || thread.polled || waits) continue;
      thread.waits_at = nullptr;
      current = &thread;
      position = &thread.position;
      thread.fiber.resume(thread_body);
      ran = true;
      if (!thread.polled) group->progressed = true;
    }
  }
}

void run_group(Group& running, const Launch& shape, int64_t first_block, int block_count) {
  const int warps = shape.threads / kWarpSize;
  running.blocks.assign(block_count, {.warps = std::vector<Warp>(warps), .gate = {shape.threads}});
  running.unfinished = running.cluster_gate.expected = block_count * shape.threads;
  if (int(threads.size()) < running.unfinished) threads.resize(running.unfinished);
  for (int b = 0; b < block_count; ++b) {
    Block& block = running.blocks[b];
    block.shared.assign(ceil_div(shape.shared_bytes, kPieceBytes), {{~0u, ~0u, ~0u, ~0u}});  // NaNs
    const int64_t line = (first_block + b) / shape.blocks_x;
    const int x = int((first_block + b) % shape.blocks_x), y = int(line % shape.blocks_y),
              z = int(line / shape.blocks_y);
    for (int t = 0; t < shape.threads; ++t) {
      Thread& thread = threads[b * shape.threads + t];
      thread.position = {t, shape.threads, x, y, z, reinterpret_cast<char*>(block.shared.data())};
      thread.block = &block;
      thread.finished = false;
      thread.waits_at = nullptr;
      thread.copies.clear();
    }
  }
  for (int idle = 0; running.unfinished > 0; idle = running.progressed ? 0 : idle + 1) {
    if (idle == kIdleRoundsForDeadlock) {
      threads.clear();
      throw std::runtime_error("the kernel is deadlocked");
    }
    if (idle % kIdleRoundsPerTick == kIdleRoundsPerTick - 1) ++running.ticks;
    running.progressed = false;
    for (int turn = 0; turn < block_count * warps; ++turn) {
      run_warp(chance() % (block_count * warps));
      deliver_some(false);
    }
  }
  deliver_some(true);
}

void check_launch(const Launch& shape, const Limits& limits) {
  const auto require = [](bool holds, const char* what) {
    if (!holds) throw std::runtime_error(std::string("a GPU would refuse this launch: ") + what);
  };
  require(shape.blocks_x >= 1 && shape.blocks_x <= INT32_MAX, "grid x");
  require(shape.blocks_y >= 1 && shape.blocks_y <= 65535, "grid y");
  require(shape.blocks_z >= 1 && shape.blocks_z <= 65535, "grid z");
  require(shape.threads >= 1 && shape.threads <= 1024 && shape.threads % kWarpSize == 0, "block");
  require(shape.shared_bytes <= limits.shared_bytes, "shared memory");
  require(!shape.early_start || limits.architecture >= 90, "early start");
  require(
      !shape.cooperative || (limits.cooperative && shape.blocks_x * shape.blocks_y <= limits.multiprocessors),
      "co-residency");
  require(!shape.cluster_size ||
              (shape.cluster_size <= kMaxClusterSize && limits.clusters[shape.cluster_size] > 0 &&
               shape.blocks_x % shape.cluster_size == 0),
          "cluster");
}

// The same offset in another block's shared memory.
template <class T>
T* twin_in(Block& block, T* own) {
  const size_t offset = reinterpret_cast<char*>(own) - position->shared;
  if (offset + sizeof(T) > block.shared.size() * kPieceBytes || offset % sizeof(T))
    fault("a bad shared address");
  return reinterpret_cast<T*>(reinterpret_cast<char*>(block.shared.data()) + offset);
}

}  // namespace

void run(const void* entry, const Launch& shape, const void* params, const Limits& limits, Fault planted) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  check_launch(shape, limits);
  Group running{reinterpret_cast<void (*)(const void*)>(const_cast<void*>(entry)), params,
                limits.architecture};
  running.planted = planted;
  group = &running;
  const int64_t blocks = shape.blocks_x * shape.blocks_y * shape.blocks_z;
  const int together = shape.cooperative ? int(blocks) : std::max(shape.cluster_size, 1);
  const bool backwards = chance() % 2;
  for (int64_t done = 0; done < blocks; done += together) {
    run_group(running, shape, backwards ? blocks - together - done : done, together);
  }
  if (running.fault) throw DeviceError(std::string("device-side assertion: ") + running.fault);
}

int architecture() { return group->architecture; }
bool is_planted(Fault fault) { return group->planted == fault; }

// A GPU would stop at the first.
void fault(const char* message) {
  if (!group->fault) group->fault = message;
}

int clock_ticks() { return group->ticks; }
void sync_block() { pass(current->block->gate); }
void sync_cluster() { pass(group->cluster_gate); }

void with_warp(void* argument, void (*combine)(void* const* arguments)) {
  Warp& warp = current->block->warps[position->thread / kWarpSize];
  warp.arguments[position->thread % kWarpSize] = argument;
  if (warp.gate.arrived == kWarpSize - 1) combine(warp.arguments);
  pass(warp.gate);
}

void start_copy(Piece* to, const Piece* from) { current->copies.emplace_back(to, from); }

void finish_copies() {
  for (const auto& [to, from] : current->copies) *to = *from;
  current->copies.clear();
}

void poll() {
  current->polled = true;
  current->fiber.suspend();
}

void store_later(uint32_t* to, uint32_t word) { post({to, {{word}}, sizeof(word)}); }

void init_barrier(uint64_t* barrier) { *reinterpret_cast<Mbarrier*>(barrier) = {0, 1, 0}; }

void expect_bytes(uint64_t* barrier, int bytes) {
  Mbarrier& state = *reinterpret_cast<Mbarrier*>(barrier);
  if (state.pending_arrivals != 1 || bytes >= 1 << 20) fault("a bad arrival at an mbarrier");
  state.pending_bytes += bytes;
  --state.pending_arrivals;
  state.settle();
}

bool phase_ended(const uint64_t* barrier, int parity) {
  return reinterpret_cast<const Mbarrier*>(barrier)->phases % 2 != parity;
}

void send_later(int rank, Piece* to, const Piece& piece, uint64_t* barrier) {
  Block& block = group->blocks.at(rank);
  auto* state = reinterpret_cast<Mbarrier*>(twin_in(block, barrier));
  if (state->pending_arrivals > 1) fault("an mbarrier was used before it was initialised");
  post({twin_in(block, to), piece, kPieceBytes, state, &block});
}

}  // namespace fused_rnn::cuda::host
