// The fake libcuda: streams, events, captures and graphs.

#include <chrono>
#include <memory>
#include <optional>
#include <utility>

#include "card.h"

using Clock = std::chrono::steady_clock;

struct CUevent_st {
    CUcontext context;
    bool is_timed;
    CUstream stream = nullptr;
    // Set when the stream reaches the last record.
    std::shared_ptr<std::optional<Clock::time_point>> reached{};
};

struct CUgraph_st {
    std::vector<Work> nodes;
};

struct CUgraphExec_st {
    std::vector<Work> nodes;
};

namespace {

thread_local CUstream capturing;

CUresult run_queued(CUstream stream) {
    std::atomic<CUresult>& fault = stream->context->fault;
    if (is_staged("lost")) fault = CUDA_ERROR_LAUNCH_FAILED;
    for (const Work& work : std::exchange(stream->queued, {}))
        if (const char* why = fault ? nullptr : work()) fault = refuse(CUDA_ERROR_ILLEGAL_ADDRESS, why);
    return fault;
}

}  // namespace

CUresult enqueue(CUstream stream, Work work) {
    if (stream->capture == CU_STREAM_CAPTURE_STATUS_INVALIDATED) return CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
    (stream->capture ? stream->captured : stream->queued).push_back(std::move(work));
    if (stream->captured.size() > 3 && is_staged("capture")) stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return CUDA_SUCCESS;
}

CUresult outside_capture(CUstream stream, const char* why) {
    if (!stream->capture) return CUDA_SUCCESS;
    stream->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    return refuse(CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED, why);
}

CUresult outside_strict_capture(const char* why) {
    return capturing && capturing->mode != CU_STREAM_CAPTURE_MODE_RELAXED ? outside_capture(capturing, why) : CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
    TRY(enter());
    return capturing ? outside_capture(capturing, "a wait for the context during a capture") : CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
    TRY(enter());
    *stream = new CUstream_st{current_context()};
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
    TRY(enter(stream));
    delete stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream stream) {
    TRY(enter(stream));
    TRY(outside_capture(stream, "a wait for the stream during a capture"));
    return run_queued(stream);
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
    TRY(enter());
    *event = new CUevent_st{current_context(), !(flags & CU_EVENT_DISABLE_TIMING)};
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
    TRY(enter(event->context));
    delete event;
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
    TRY(enter(stream));
    TRY(enter(event->context));
    TRY(outside_capture(stream, "an event that is recorded in a capture can't be waited for or timed"));
    event->stream = stream;
    event->reached = std::make_shared<std::optional<Clock::time_point>>();
    return enqueue(stream, [reached = event->reached]() -> const char* {
        *reached = Clock::now();
        return nullptr;
    });
}

CUresult cuEventSynchronize(CUevent event) {
    TRY(enter(event->context));
    return event->stream ? run_queued(event->stream) : CUDA_SUCCESS;
}

CUresult cuEventElapsedTime(float* milliseconds, CUevent start, CUevent end) {
    TRY(enter(start->context));
    if (!start->is_timed || !end->is_timed || !start->reached || !end->reached)
        return refuse(CUDA_ERROR_INVALID_HANDLE, "an event has no timing, or was never recorded");
    if (!*start->reached || !*end->reached) return refuse(CUDA_ERROR_NOT_READY, "an event has not been reached");
    *milliseconds = std::chrono::duration<float, std::milli>(**end->reached - **start->reached).count();
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode mode) {
    TRY(enter(stream));
    if (stream->capture) return refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is already capturing");
    stream->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
    stream->mode = mode;
    capturing = stream;
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
    TRY(enter(stream));
    if (!stream->capture) return refuse(CUDA_ERROR_ILLEGAL_STATE, "the stream is not capturing");
    if (capturing != stream && stream->mode != CU_STREAM_CAPTURE_MODE_RELAXED)
        return refuse(CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD, "another thread began the capture");
    const auto status = std::exchange(stream->capture, CU_STREAM_CAPTURE_STATUS_NONE);
    auto nodes = std::exchange(stream->captured, {});
    capturing = nullptr;
    *graph = status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? new CUgraph_st{std::move(nodes)} : nullptr;
    return *graph ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph, unsigned long long) {
    TRY(enter());
    if (is_staged("graph_memory")) return CUDA_ERROR_OUT_OF_MEMORY;
    *executable = new CUgraphExec_st{{graph->nodes.begin() + is_staged("replay"), graph->nodes.end()}};
    return CUDA_SUCCESS;
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
    TRY(enter(stream));
    note("graph");
    for (const Work& node : executable->nodes) TRY(enqueue(stream, node));
    return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
    delete graph;
    return CUDA_SUCCESS;
}

CUresult cuGraphExecDestroy(CUgraphExec executable) {
    delete executable;
    return CUDA_SUCCESS;
}
