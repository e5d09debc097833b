// A GPU on one host thread. Every CUDA thread is a fiber, warps take turns in random order and run as far as
// they can, and stores to other blocks arrive late and out of order. A missing barrier therefore shows as a
// wrong result; the hardware's own reordering of memory accesses does not.
#pragma once

#include "cuda/device.h"
#include "cuda/tiling.h"

namespace fused_rnn::cuda::host {

// What a test can plant in a launch: its first message between blocks is lost, or one sum of each mma is
// wrong.
enum class Fault { none, lost_message, wrong_sum };

// Throws for a launch that a GPU with these limits would refuse, that deadlocks, or that calls `fault`.
void run(const void* entry, const Launch& shape, const void* params, const Limits& limits, Fault planted);

// The rest is for the running CUDA thread.
struct Position {
  int thread, threads, block_x, block_y, block_z;
  char* shared;
};
extern const Position* position;

int architecture();
bool is_planted(Fault fault);
void fault(const char* message);
// Time passes only while no thread can get on.
int clock_ticks();
void sync_block();
void sync_cluster();

// Waits for the whole warp. The last lane to come calls combine with every lane's argument.
void with_warp(void* argument, void (*combine)(void* const* arguments));

void start_copy(Piece* to, const Piece* from);
void finish_copies();

// Lets other threads run. It is what a thread does when it may be waiting for another block.
void poll();
void store_later(uint32_t* to, uint32_t word);

void init_barrier(uint64_t* barrier);
void expect_bytes(uint64_t* barrier, int bytes);
bool phase_ended(const uint64_t* barrier, int parity);
void send_later(int rank, Piece* to, const Piece& piece, uint64_t* barrier);

}  // namespace fused_rnn::cuda::host
