// Runs a kernel on the CPU, one cluster at a time. Each CUDA thread is a fiber, which runs until it
// must wait for others.
#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#define _XOPEN_SOURCE 700

#include "simulator/scheduler.h"

#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

namespace cukern::simulator {

const Thread* current;

namespace {

constexpr unsigned kWarpSize = 32;
constexpr unsigned kMostBlockThreads = 1024;
constexpr unsigned kMostThreads = kMostBlockThreads * kMostClusterBlocks;
constexpr unsigned kMostSharedBytes = 227 << 10;
constexpr size_t kStackBytes = (256 << 10) + 320;  // The odd size spreads stacks over cache sets.

struct Warp {
  Barrier barrier;
  unsigned values[2][kWarpSize];  // A lane may start an exchange while others read the last.
};

struct Fiber {
  Thread thread;
  bool started, finished;
  const Barrier* barrier;  // What it waits for, if anything: the end of `generation`.
  unsigned generation, cluster_generation;
  jmp_buf state;
};

Fiber fibers[kMostThreads];
Warp warps[kMostThreads / kWarpSize];
Barrier blocks[kMostClusterBlocks], cluster;
alignas(16) char shared_bytes[kMostClusterBlocks][kMostSharedBytes];

void (*kernel)(const void*);
const void* parameters;
unsigned cluster_threads;
unsigned long long cluster_serial;
Fiber* running;
const char* failure;
jmp_buf scheduler;

__attribute__((noinline)) void switch_to(jmp_buf target, jmp_buf saved) {
  if (_setjmp(saved) == 0) _longjmp(target, 1);
}

// A fiber's whole life: it runs one thread of each cluster that it is given.
void serve() {
  while (true) {
    kernel(parameters);
    running->finished = true;
    switch_to(scheduler, running->state);
  }
}

// Only the first switch to a fiber uses ucontext, which costs a system call.
__attribute__((noinline)) void start(Fiber& fiber) {
  static char* stacks[kMostThreads];
  const size_t index = &fiber - fibers;
  if (stacks[index] == nullptr) stacks[index] = static_cast<char*>(malloc(kStackBytes));
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stacks[index];
  context.uc_stack.ss_size = kStackBytes;
  makecontext(&context, serve, 0);
  fiber.started = true;
  if (_setjmp(scheduler) == 0) setcontext(&context);
}

// Resumes the lanes of a warp until none can go on, and says whether any did. A warp thus runs as
// far ahead of the others as barriers let it, which shows up a missing one.
bool advance(Fiber* warp) {
  for (bool ever = false;; ever = true) {
    bool moved = false;
    for (Fiber* fiber = warp; fiber < warp + kWarpSize && failure == nullptr; ++fiber) {
      if (fiber->finished || (fiber->barrier && fiber->barrier->generation == fiber->generation)) {
        continue;
      }
      fiber->barrier = nullptr;
      running = fiber;
      current = &fiber->thread;
      fiber->started ? switch_to(fiber->state, scheduler) : start(*fiber);
      moved = true;
    }
    if (!moved) return ever;
  }
}

void run_cluster() {
  for (bool moved = true; moved;) {
    moved = false;
    for (unsigned first = 0; first < cluster_threads; first += kWarpSize) {
      moved |= advance(fibers + first);
    }
  }
  for (unsigned i = 0; i < cluster_threads; ++i) {
    if (fibers[i].finished) continue;
    fibers[i].started = false;  // Abandon its stack.
    if (failure == nullptr) failure = "a barrier or shuffle waits for a thread that never comes";
  }
}

}  // namespace

void fail(const char* message) {
  failure = message;
  _longjmp(scheduler, 1);
}

void wait(const Barrier& barrier, unsigned generation) {
  if (barrier.generation != generation) return;
  running->barrier = &barrier;
  running->generation = generation;
  switch_to(scheduler, running->state);
}

const unsigned* exchange(unsigned value) {
  Warp& warp = warps[(running - fibers) / kWarpSize];
  unsigned* values = warp.values[warp.barrier.generation % 2];
  values[current->thread_index.x % kWarpSize] = value;
  wait(warp.barrier, warp.barrier.arrive(kWarpSize));
  return values;
}

void sync_block() {
  Barrier& block = blocks[current->cluster_rank];
  wait(block, block.arrive(current->block_size.x));
}

void cluster_arrive() { running->cluster_generation = cluster.arrive(cluster_threads); }
void cluster_wait() { wait(cluster, running->cluster_generation); }

// Returns null, or what went wrong. One launch runs at a time.
extern "C" CUKERN_EXPORT const char* launch(void (*function)(const void*), const void* arguments,
                                            unsigned long long grid, unsigned block,
                                            unsigned cluster_blocks, unsigned shared) {
  if (grid == 0 || grid >= 1u << 31) return "impossible grid";
  if (block == 0 || block > kMostBlockThreads || block % kWarpSize != 0) return "impossible block";
  if (cluster_blocks > kMostClusterBlocks || grid % cluster_blocks != 0)
    return "impossible cluster";
  if (shared > kMostSharedBytes) return "too much shared memory";

  kernel = function;
  parameters = arguments;
  cluster_threads = block * cluster_blocks;
  failure = nullptr;
  for (unsigned first = 0; first < grid && failure == nullptr; first += cluster_blocks) {
    cluster = {};
    ++cluster_serial;
    for (unsigned rank = 0; rank < cluster_blocks; ++rank) {
      blocks[rank] = {};
      memset(shared_bytes[rank], 0xff, shared);
      for (unsigned index = 0; index < block; ++index) {
        Fiber& fiber = fibers[rank * block + index];
        fiber.thread = {{index}, {first + rank}, {block},           {unsigned(grid)},
                        rank,    cluster_serial, shared_bytes[rank]};
        fiber.finished = false;
        fiber.barrier = nullptr;
        warps[(&fiber - fibers) / kWarpSize].barrier = {};
      }
    }
    run_cluster();
  }
  return failure;
}

}  // namespace cukern::simulator
