// Runs a kernel's grid on the calling thread, one block at a time.
//
// A fiber runs until it has to wait, so a missing barrier shows as a wrong result. Blocks and
// warps take turns in both orders, so that neither order can be relied on.

#include <ucontext.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "card.h"
#include "device.h"
// The kernels come after the header that stands in for CUDA C++.
#include "../kernels/kernels.cu"

namespace {

constexpr size_t STACK_BYTES = 64 << 10;
constexpr uint4 NANS = {~0u, ~0u, ~0u, ~0u};

enum class Waiting { No, ForWarp, ForBlock, Ended };

struct Fiber {
    std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
    void* resume[5];
    Waiting waiting;
    bool has_awaited_kernels;
    std::vector<std::pair<uint4*, const uint4*>> copies;
};

std::vector<std::unique_ptr<Fiber>> fibers;
void* scheduler[5];
std::function<void()> body;
// What lanes are offering, and what they offered in their warp's last exchange.
std::vector<Offer> offered(1024), exchanged(1024);
// The launch's dynamic shared memory.
std::vector<uint4> shared;
bool backwards;
const char* fault;

// The compiler's own jumps save three registers, where swapcontext makes a system call.
__attribute__((noipa)) void jump(void** to) { __builtin_longjmp(to, 1); }

__attribute__((noipa)) void wait(Waiting reason) {
    Fiber& own = *fibers[threadIdx.x];
    own.waiting = reason;
    if (!__builtin_setjmp(own.resume)) jump(scheduler);
}

void run_fiber() {
    for (;;) {
        wait(Waiting::Ended);
        bool& has_awaited = fibers[threadIdx.x]->has_awaited_kernels = false;
        body();
        if (!has_awaited) fault = "a thread ended without waiting for earlier kernels";
    }
}

__attribute__((noipa)) void add_fiber() {
    threadIdx = {unsigned(fibers.size()), 0, 0};
    fibers.emplace_back(new Fiber);
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {};
    context.uc_stack.ss_sp = fibers.back()->stack.get();
    // Staggered, or the tops of all the stacks would compete for a few lines of the cache.
    context.uc_stack.ss_size = STACK_BYTES - fibers.size() % 16 * 256;
    context.uc_link = nullptr;
    makecontext(&context, run_fiber, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

__attribute__((noipa)) void resume(unsigned thread) {
    threadIdx = {thread, 0, 0};
    if (!__builtin_setjmp(scheduler)) jump(fibers[thread]->resume);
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
        std::copy_n(&offered[first], WARP, &exchanged[first]);
    }
}

const char* run_block() {
    const unsigned threads = blockDim.x;
    for (unsigned thread = 0; thread < threads; thread++) fibers[thread]->waiting = Waiting::No;
    std::fill(shared.begin(), shared.end(), NANS);
    for (;;) {
        for (unsigned first = 0; first < threads; first += WARP)
            if (const char* stuck = run_warp(backwards ? threads - WARP - first : first)) return stuck;
        unsigned ended = 0;
        for (unsigned thread = 0; thread < threads; thread++) ended += fibers[thread]->waiting == Waiting::Ended;
        if (ended == threads) return nullptr;
        if (ended > 0) return "only some threads of a block reached a barrier";
    }
}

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
#include "names.inc"
};

}  // namespace

void __syncthreads() { wait(Waiting::ForBlock); }

const Offer* exchange_in_warp(Offer own) {
    offered[threadIdx.x] = own;
    wait(Waiting::ForWarp);
    return &exchanged[threadIdx.x / WARP * WARP];
}

void await_earlier_kernels() { fibers[threadIdx.x]->has_awaited_kernels = true; }

uint4* dynamic_shared() { return shared.data(); }

// The old word is gone at once and the new one comes late, so that neither can be read too soon.
void copy_async(uint4* to, const uint4* from) {
    if (to < shared.data() || to >= shared.data() + shared.size()) {
        fault = "a copy is outside the launch's shared memory";
        return;
    }
    *to = NANS;
    fibers[threadIdx.x]->copies.emplace_back(to, from);
}

void await_copies() {
    auto& copies = fibers[threadIdx.x]->copies;
    for (const auto& [to, from] : copies) *to = *from;
    copies.clear();
}

const Kernel* find_kernel(const std::string& name) { return KERNELS.count(name) ? &KERNELS.at(name) : nullptr; }

const char* emulate(const Kernel& kernel, Grid grid, void** arguments) {
    static std::mutex one_at_a_time;
    const std::lock_guard guard(one_at_a_time);
    while (fibers.size() < grid.threads) add_fiber();
    body = [&] { kernel.call(arguments); };
    gridDim = {grid.x, grid.y, grid.z};
    blockDim = {grid.threads, 1, 1};
    shared.resize(grid.shared_bytes / sizeof(uint4));
    const size_t blocks = size_t(grid.x) * grid.y * grid.z;
    for (size_t i = 0; i < blocks && !fault; i++) {
        const size_t block = i % 2 ? blocks - 1 - i / 2 : i / 2;
        blockIdx = {unsigned(block % grid.x), unsigned(block / grid.x % grid.y), unsigned(block / grid.x / grid.y)};
        backwards = !backwards;
        if (const char* stuck = run_block()) fault = stuck;
    }
    if (fault) fibers.clear();
    return std::exchange(fault, nullptr);
}
