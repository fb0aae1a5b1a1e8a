// The fake libcuda: memory. An allocation starts as NaNs, and ends at a page that can't be touched.

#include <sys/mman.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "card.h"

namespace {

constexpr size_t ALIGNMENT = 256;
// A multiple of every page size.
constexpr size_t PAGE = 64 << 10;
// Larger allocations stay sparse.
constexpr size_t MOST_FILLED = 64 << 20;
constexpr unsigned char FILL = 0xff;

struct Allocation {
    CUcontext context;
    size_t bytes;
};

std::mutex lock;
std::map<CUdeviceptr, Allocation> allocations;

size_t round_up(size_t value, size_t step) { return (value + step - 1) / step * step; }
unsigned char* pointer(CUdeviceptr address) { return reinterpret_cast<unsigned char*>(address); }

CUresult check_range(CUstream stream, CUdeviceptr address, size_t bytes) {
    TRY(enter(stream));
    return is_on_card(pointer(address), bytes) ? CUDA_SUCCESS : refuse(CUDA_ERROR_INVALID_VALUE, "a range is in no allocation");
}

}  // namespace

bool is_on_card(const void* start, size_t bytes) {
    const std::lock_guard guard(lock);
    const auto address = reinterpret_cast<CUdeviceptr>(start);
    auto before = allocations.upper_bound(address);
    if (before-- == allocations.begin()) return false;
    return before->second.context == current_context() && address + bytes <= before->first + before->second.bytes;
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
    TRY(enter());
    *total = current_context()->memory_bytes;
    *free = *total - current_context()->used_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
    TRY(enter());
    TRY(outside_strict_capture("cuMemAlloc during a capture"));
    if (bytes == 0) return refuse(CUDA_ERROR_INVALID_VALUE, "an allocation of no bytes");
    const CUcontext context = current_context();
    if (context->used_bytes + bytes > context->memory_bytes || bytes > state_or("allocation_mib", 1e9) * (1 << 20))
        return CUDA_ERROR_OUT_OF_MEMORY;
    const size_t usable = round_up(bytes, PAGE), padded = round_up(bytes, ALIGNMENT);
    void* map = mmap(nullptr, usable + PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (map == MAP_FAILED || mprotect(map, usable, PROT_READ | PROT_WRITE)) return CUDA_ERROR_OUT_OF_MEMORY;
    *address = reinterpret_cast<CUdeviceptr>(map) + usable - padded;
    const size_t filled = bytes > MOST_FILLED ? padded - bytes : padded;
    memset(pointer(*address) + padded - filled, FILL, filled);
    context->used_bytes += bytes;
    const std::lock_guard guard(lock);
    allocations[*address] = {context, bytes};
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
    TRY(enter());
    TRY(outside_strict_capture("cuMemFree during a capture"));
    const std::lock_guard guard(lock);
    const auto found = allocations.extract(address);
    if (!found) return refuse(CUDA_ERROR_INVALID_VALUE, "freed an address that is no allocation");
    const size_t bytes = found.mapped().bytes, usable = round_up(bytes, PAGE), padded = round_up(bytes, ALIGNMENT);
    if (std::any_of(pointer(address) + bytes, pointer(address) + padded, [](auto byte) { return byte != FILL; })) {
        // Memory is mostly freed on the way out, where an error would go unseen.
        fputs("fake CUDA: something wrote past the end of an allocation\n", stderr);
        abort();
    }
    munmap(pointer(address) + padded - usable, usable + PAGE);
    found.mapped().context->used_bytes -= bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t bytes, CUstream stream) {
    TRY(check_range(stream, address, bytes));
    return enqueue(stream, [=]() -> const char* {
        const size_t first = round_up(address, PAGE), end = (address + bytes) / PAGE * PAGE;
        if (value || bytes <= MOST_FILLED) {
            memset(pointer(address), value, bytes);
        } else {
            memset(pointer(address), 0, first - address);
            madvise(pointer(first), end - first, MADV_DONTNEED);
            memset(pointer(end), 0, address + bytes - end);
        }
        return nullptr;
    });
}

// Host memory is always pageable here. The driver stages it before an upload returns, and a graph can't.
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream stream) {
    TRY(check_range(stream, to, bytes));
    TRY(outside_capture(stream, "a copy from pageable memory during a capture"));
    return enqueue(stream, [to, staged = std::string(static_cast<const char*>(from), bytes)]() -> const char* {
        staged.copy(reinterpret_cast<char*>(to), staged.size());
        return nullptr;
    });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream stream) {
    TRY(check_range(stream, from, bytes));
    TRY(outside_capture(stream, "a copy to pageable memory during a capture"));
    return enqueue(stream, [=]() -> const char* {
        memcpy(to, pointer(from), bytes);
        return nullptr;
    });
}
