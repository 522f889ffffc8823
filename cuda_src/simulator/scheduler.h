// What a simulated kernel and the scheduler know of each other.
#pragma once

#define CUKERN_EXPORT __attribute__((visibility("default")))

#pragma GCC visibility push(default)
namespace cukern::simulator {

struct Dim {
  unsigned x;
};

struct Thread {
  Dim thread_index, block_index, block_size, grid_size;
  unsigned cluster_rank;
  unsigned long long cluster_serial;  // Differs from every earlier cluster's.
  char* dynamic_shared;
};

struct Barrier {
  unsigned arrived, generation;

  // Returns the generation that ends when all `expected` threads have arrived.
  unsigned arrive(unsigned expected) {
    if (++arrived < expected) return generation;
    arrived = 0;
    return generation++;
  }
};

constexpr unsigned kMostClusterBlocks = 16;

extern const Thread* current;

// Ends the launch with an error.
[[noreturn]] void fail(const char* message);

// Lets other threads run until `generation` has ended.
void wait(const Barrier& barrier, unsigned generation);

// Waits for the whole warp, and returns the value that each lane brought.
const unsigned* exchange(unsigned value);

void sync_block();
void cluster_arrive();
void cluster_wait();

}  // namespace cukern::simulator
#pragma GCC visibility pop
