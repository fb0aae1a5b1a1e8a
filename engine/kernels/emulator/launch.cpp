// Runs a kernel's grid on the calling thread, one block at a time.
//
// A fiber runs until it has to wait, so a missing barrier shows as a wrong result. Blocks and
// warps take turns in both orders, so that neither order can be relied on.

#include <setjmp.h>
#include <ucontext.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "cuda.h"
// The kernels come after the header that stands in for CUDA.
#include "../kernels.cu"

namespace {

constexpr size_t STACK_BYTES = 64 << 10;

enum class Waiting { No, ForWarp, ForBlock, Ended };

struct Fiber {
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    jmp_buf resume;
    Waiting waiting;
};

thread_local std::vector<std::unique_ptr<Fiber>> fibers;
thread_local jmp_buf scheduler;
thread_local std::function<void()> body;
// What lanes are offering, and what they offered in their warp's last exchange.
thread_local Offer offered[1024], exchanged[1024];
thread_local bool backwards;

// _setjmp, unlike swapcontext, makes no system call.
void wait(Waiting reason) {
    Fiber& own = *fibers[threadIdx.x];
    own.waiting = reason;
    if (!_setjmp(own.resume)) _longjmp(scheduler, 1);
}

void run_fiber() {
    for (;;) {
        wait(Waiting::Ended);
        body();
    }
}

__attribute__((noinline)) void add_fiber() {
    threadIdx = {unsigned(fibers.size()), 0, 0};
    fibers.emplace_back(new Fiber);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = fibers.back()->stack.get();
    context.uc_stack.ss_size = STACK_BYTES;
    context.uc_link = nullptr;
    makecontext(&context, run_fiber, 0);
    if (!_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noinline)) void resume(unsigned thread) {
    threadIdx = {thread, 0, 0};
    if (!_setjmp(scheduler)) _longjmp(fibers[thread]->resume, 1);
}

// Runs a warp up to the block's next barrier.
const char* run_warp(unsigned first) {
    for (;;) {
        int exchanging = 0;
        for (unsigned thread = first; thread < first + WARP; thread++) {
            if (fibers[thread]->waiting != Waiting::Ended) resume(thread);
            exchanging += fibers[thread]->waiting == Waiting::ForWarp;
        }
        if (exchanging == 0) return nullptr;
        if (exchanging < WARP) return "only some lanes of a warp reached a warp operation";
        std::copy_n(offered + first, WARP, exchanged + first);
    }
}

const char* run_block() {
    const unsigned threads = blockDim.x;
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread]->waiting = Waiting::No;
    for (;;) {
        for (unsigned first = 0; first < threads; first += WARP)
            if (const char* fault = run_warp(backwards ? threads - WARP - first : first)) return fault;
        unsigned ended = 0;
        for (unsigned thread = 0; thread < threads; thread++) ended += fibers[thread]->waiting == Waiting::Ended;
        if (ended == threads) return nullptr;
        if (ended > 0) return "only some threads of a block reached a barrier";
    }
}

struct Kernel {
    // A letter for each parameter: pointer, int or float.
    std::string signature;
    std::function<void(void**)> call;
};

template <typename... Parameters, size_t... INDEX>
void unpack(void (*function)(Parameters...), void** arguments, std::index_sequence<INDEX...>) {
    function(*static_cast<Parameters*>(arguments[INDEX])...);
}

template <typename... Parameters>
Kernel wrap(void (*function)(Parameters...)) {
    return {{(std::is_pointer_v<Parameters> ? 'p' : std::is_same_v<Parameters, int> ? 'i' : 'f')...},
            [=](void** arguments) { unpack(function, arguments, std::index_sequence_for<Parameters...>{}); }};
}

#define KERNEL(name) {#name, wrap(name)}
const std::map<std::string, Kernel> KERNELS = {
    KERNEL(embed),     KERNEL(rms_norm),   KERNEL(gate),         KERNEL(rotate_and_store),
    KERNEL(attend_16), KERNEL(attend_32),  KERNEL(attend_64),    KERNEL(attend_80),
    KERNEL(attend_96), KERNEL(attend_128), KERNEL(merge_splits), KERNEL(sample),
    KERNEL(fill_noise), KERNEL(read_all), KERNEL(multiply_bytes), KERNEL(widen_bytes),
    KERNEL(adjust_heads),
};

}  // namespace

void __syncthreads() { wait(Waiting::ForBlock); }

const Offer* exchange_in_warp(Offer own) {
    offered[threadIdx.x] = own;
    wait(Waiting::ForWarp);
    return exchanged + threadIdx.x / WARP * WARP;
}

// Takes its arguments as cuLaunchKernel does. Gives null, or what was wrong.
extern "C" const char* brim_emulate(const char* name, const unsigned* grid, unsigned threads, const char* signature,
                                    void** arguments) {
    const auto kernel = KERNELS.find(name);
    if (kernel == KERNELS.end()) return "there is no such kernel";
    if (kernel->second.signature != signature) return "the arguments don't match the kernel's parameters";
    if (threads == 0 || threads > 1024 || threads % WARP) return "a block must be 1 to 32 whole warps";
    if (!grid[0] || !grid[1] || !grid[2] || grid[1] > 65535 || grid[2] > 65535) return "the grid is empty or too large";

    while (fibers.size() < threads) add_fiber();
    body = [&] { kernel->second.call(arguments); };
    gridDim = {grid[0], grid[1], grid[2]};
    blockDim = {threads, 1, 1};
    const size_t blocks = size_t(grid[0]) * grid[1] * grid[2];
    for (size_t i = 0; i < blocks; i++) {
        const size_t block = i % 2 ? blocks - 1 - i / 2 : i / 2;
        blockIdx = {unsigned(block % grid[0]), unsigned(block / grid[0] % grid[1]), unsigned(block / grid[0] / grid[1])};
        backwards = !backwards;
        if (const char* fault = run_block()) {
            fibers.clear();
            return fault;
        }
    }
    return nullptr;
}
