// The fake libnvidia-ml. Besides state.h's names, `error` makes every query fail with that code, and
// `mw`, `mj`, `bytes`, `reasons`, `gpm` and `metricN` are readings. A missing or negative one is "not
// supported". A MIG slice has `slice_bytes` and `slice_metricN`.

#include <nvml.h>
#include <stdlib.h>

#include "state.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

// The fake libcuda's first card, and its slice.
#define CARD_UUID "GPU-11111111-1111-1111-1111-111111111111"
#define SLICE_UUID "MIG-77777777-7777-7777-7777-777777777777"
#define SLICE_ID 9

struct nvmlDevice_st { int unused; };
struct nvmlGpmSample_st { int number, is_of_slice; };

static struct nvmlDevice_st card, slice;
static int samples_taken;

static double state(const char *name) { return state_or(name, -1); }

static nvmlReturn_t status(nvmlDevice_t device, nvmlDevice_t wanted, const char *name) {
    if (device != wanted) return NVML_ERROR_INVALID_ARGUMENT;
    if (state("error") > 0) return state("error");
    return state(name) < 0 ? NVML_ERROR_NOT_SUPPORTED : NVML_SUCCESS;
}

#define ANSWER(wanted, name, output)                                       \
    if (status(device, wanted, name)) return status(device, wanted, name); \
    output = state(name);                                                  \
    return NVML_SUCCESS

nvmlReturn_t nvmlInit(void) { return NVML_SUCCESS; }
nvmlReturn_t nvmlShutdown(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
    *device = !strcmp(uuid, CARD_UUID) ? &card : !strcmp(uuid, SLICE_UUID) && is_staged("mig") ? &slice : NULL;
    return *device ? NVML_SUCCESS : NVML_ERROR_NOT_FOUND;
}

nvmlReturn_t nvmlDeviceGetDeviceHandleFromMigDeviceHandle(nvmlDevice_t device, nvmlDevice_t *parent) {
    *parent = &card;
    return device == &slice ? NVML_SUCCESS : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlDeviceGetGpuInstanceId(nvmlDevice_t device, unsigned *id) {
    *id = SLICE_ID;
    return device == &slice ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
}

nvmlReturn_t nvmlDeviceGetPowerUsage(nvmlDevice_t device, unsigned *milliwatts) { ANSWER(&card, "mw", *milliwatts); }

nvmlReturn_t nvmlDeviceGetTotalEnergyConsumption(nvmlDevice_t device, unsigned long long *millijoules) {
    ANSWER(&card, "mj", *millijoules);
}

nvmlReturn_t nvmlDeviceGetCurrentClocksThrottleReasons(nvmlDevice_t device, unsigned long long *reasons) {
    ANSWER(&card, "reasons", *reasons);
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
    if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    ANSWER(device, device == &slice ? "slice_bytes" : "bytes", memory->used);
}

nvmlReturn_t nvmlGpmQueryDeviceSupport(nvmlDevice_t device, nvmlGpmSupport_t *support) {
    if (support->version != NVML_GPM_SUPPORT_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    ANSWER(&card, "gpm", support->isSupportedDevice);
}

nvmlReturn_t nvmlGpmSampleAlloc(nvmlGpmSample_t *sample) {
    *sample = calloc(1, sizeof **sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleFree(nvmlGpmSample_t sample) {
    free(sample);
    return NVML_SUCCESS;
}

nvmlReturn_t nvmlGpmSampleGet(nvmlDevice_t device, nvmlGpmSample_t sample) {
    *sample = (struct nvmlGpmSample_st){++samples_taken, 0};
    return status(device, &card, "gpm");
}

nvmlReturn_t nvmlGpmMigSampleGet(nvmlDevice_t device, unsigned id, nvmlGpmSample_t sample) {
    *sample = (struct nvmlGpmSample_st){++samples_taken, 1};
    return id == SLICE_ID ? status(device, &card, "gpm") : NVML_ERROR_INVALID_ARGUMENT;
}

nvmlReturn_t nvmlGpmMetricsGet(nvmlGpmMetricsGet_t *request) {
    if (request->version != NVML_GPM_METRICS_GET_VERSION) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
    if (!request->sample1->number || request->sample2->number <= request->sample1->number)
        return NVML_ERROR_INVALID_ARGUMENT;
    for (nvmlGpmMetric_t *metric = request->metrics; metric < request->metrics + request->numMetrics; metric++) {
        char name[32];
        snprintf(name, sizeof name, "%smetric%u", request->sample2->is_of_slice ? "slice_" : "", metric->metricId);
        *metric = (nvmlGpmMetric_t){metric->metricId, status(&card, &card, name), state(name), {"", "", "%"}};
    }
    return NVML_SUCCESS;
}
