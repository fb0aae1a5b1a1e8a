// The fake libcuda: devices, contexts, modules and launches.

#include <array>
#include <cstdint>
#include <map>

#include "card.h"

struct CUfunc_st {
    std::string name;
    const Kernel* kernel;
    CUcontext context;
    int most_shared_bytes = 48 << 10;
};

struct CUmod_st {
    CUcontext context;
    std::map<std::string, CUfunc_st> functions{};
};

namespace {

constexpr int MULTIPROCESSORS = 2;
// Mappings are sparse, so the first card can hold a large pool. The second has 64 MiB to spare.
CUctx_st contexts[] = {{size_t(16) << 30}, {(size_t(2) << 30) + (64 << 20)}};
std::atomic<bool> is_initialised;
thread_local CUcontext current;

CUresult check_device(CUdevice device) {
    if (!is_initialised) return refuse(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not been called");
    return 0 <= device && device < state_or("cards", 2) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

// From the programming guide's table. A multiprocessor has 1 KiB more.
int most_shared_bytes() {
    const std::map<int, int> kib = {{75, 64}, {80, 163}, {90, 227}, {100, 227}};
    return (kib.count(capability()) ? kib.at(capability()) : 99) << 10;
}

// Machine code runs on its own major version, and PTX on any later card.
bool has_code_for_card(const char* fatbin) {
    const auto read = [&](size_t offset, size_t bytes) {
        uint64_t value = 0;
        memcpy(&value, fatbin + offset, bytes);
        return value;
    };
    if (read(0, 4) != 0xba55ed50) return false;
    for (size_t at = read(6, 2); at < read(6, 2) + read(8, 8); at += read(at + 4, 4) + read(at + 8, 8)) {
        const int architecture = read(at + 28, 4);
        const bool is_ptx = read(at, 2) == 1;
        if (architecture <= capability() && (is_ptx || architecture / 10 == capability() / 10)) return true;
    }
    return false;
}

}  // namespace

int capability() {
    static const int known = state_or("capability", 90);
    return known;
}

void note(const std::string& event) {
    static FILE* const calls = open_beside_library("calls", "r") ? open_beside_library("calls", "a") : nullptr;
    if (calls) fprintf(calls, "%s\n", event.c_str()), fflush(calls);
}

CUcontext current_context() { return current; }

CUresult enter(CUcontext context) {
    if (!current) return refuse(CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
    if (context && context != current) return refuse(CUDA_ERROR_INVALID_CONTEXT, "another context is current");
    return current->fault;
}

CUresult enter(CUstream stream) {
    if (!stream) return refuse(CUDA_ERROR_NOT_SUPPORTED, "the legacy stream isn't ordered with a non-blocking one");
    return enter(stream->context);
}

CUresult cuInit(unsigned flags) {
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (is_staged("lost") || state_or("cards", 2) == 0) return CUDA_ERROR_NO_DEVICE;
    is_initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
    *version = state_or("driver", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
    *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "an error of the fake driver";
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
    *count = state_or("cards", 2);
    return check_device(0);
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
    *device = ordinal;
    return check_device(ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
    snprintf(name, length, "Emulated GPU%s", is_staged("mig") ? " MIG 1g.10gb" : "");
    return check_device(device);
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    memset(uuid->bytes, is_staged("mig") ? 0x77 : 0x11 * (device + 1), sizeof uuid->bytes);
    return check_device(device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability() / 10; break;
        case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability() % 10; break;
        case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = MULTIPROCESSORS; break;
        case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: *value = 0; break;
        default: return refuse(CUDA_ERROR_NOT_SUPPORTED, "that attribute is not emulated");
    }
    return check_device(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
    TRY(check_device(device));
    *context = &contexts[device];
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) { return check_device(device); }

CUresult cuCtxGetCurrent(CUcontext* context) {
    *context = current;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
    current = context;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
    TRY(enter());
    if (state_or("driver", CUDA_VERSION) < 13000) return CUDA_ERROR_INVALID_IMAGE;
    if (!has_code_for_card(static_cast<const char*>(image))) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *module = new CUmod_st{current};
    return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
    TRY(enter(module->context));
    delete module;
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    TRY(enter(module->context));
    const Kernel* kernel = find_kernel(name);
    if (!kernel) return CUDA_ERROR_NOT_FOUND;
    *function = &module->functions.try_emplace(name, CUfunc_st{name, kernel, current}).first->second;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    TRY(enter(function->context));
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
        return refuse(CUDA_ERROR_NOT_SUPPORTED, "that attribute is not emulated");
    if (value > most_shared_bytes()) return refuse(CUDA_ERROR_INVALID_VALUE, "the card has less shared memory");
    function->most_shared_bytes = value;
    return CUDA_SUCCESS;
}

// Registers are counted as if every thread had 168.
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, CUfunction function, int threads,
                                                              size_t shared, unsigned) {
    TRY(enter(function->context));
    const int by_memory = (most_shared_bytes() + 1024) / (shared + 1024);
    *blocks = int(shared) > function->most_shared_bytes ? 0 : std::min(by_memory, 384 / threads);
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters, void** extra) {
    const unsigned x = config->gridDimX, y = config->gridDimY, z = config->gridDimZ;
    const unsigned threads = config->blockDimX, shared_bytes = config->sharedMemBytes;
    const CUstream stream = config->hStream;
    TRY(enter(stream));
    TRY(enter(function->context));
    const auto invalid = [&](const char* why) {
        return refuse(CUDA_ERROR_INVALID_VALUE, (function->name + ": " + why).c_str());
    };
    if (!x || !y || !z || x > INT32_MAX || y > 65535 || z > 65535) return invalid("the grid is empty or too large");
    if (!threads || threads > 1024 || threads % 32 || config->blockDimY != 1 || config->blockDimZ != 1 || extra)
        return invalid("a block must be a row of 1 to 32 whole warps");
    if (int(shared_bytes) > function->most_shared_bytes) return invalid("shared memory past 48 KiB needs the opt-in");
    for (unsigned i = 0; i < config->numAttrs; i++)
        if (config->attrs[i].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION || capability() < 90)
            return invalid("the only attribute is an early start, which needs compute capability 9.0");

    // A launch copies its parameters at once.
    std::array<uint64_t, 16> values{};
    const std::string& signature = function->kernel->signature;
    for (size_t i = 0; i < signature.size(); i++) {
        if (!parameters[i]) return invalid("a parameter is missing");
        memcpy(&values[i], parameters[i], signature[i] == 'p' ? 8 : 4);
    }
    note(function->name);
    if (function->name == "rms_norm" && is_staged("bad_kernel")) return CUDA_SUCCESS;
    return enqueue(stream, [=, &kernel = *function->kernel]() mutable {
        std::array<void*, 16> arguments;
        for (size_t i = 0; i < kernel.signature.size(); i++) {
            arguments[i] = &values[i];
            if (kernel.signature[i] == 'p' && values[i] && !is_on_card(reinterpret_cast<void*>(values[i]), 0))
                return "a kernel's pointer is not into the card's memory";
        }
        return emulate(kernel, {x, y, z, threads, shared_bytes}, arguments.data());
    });
}
