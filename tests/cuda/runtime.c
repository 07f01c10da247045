/* A stand-in for the CUDA runtime, so that torch's own CUDA code runs on a machine without a GPU.
 *
 * Loaded with LD_PRELOAD, it lets torch's allocator, generators, streams, graphs and autograd threads do all that they
 * do on the host. Kernels do nothing, so no computed value means anything. Copies and fills are real, and take effect
 * at once. What it does check is what CUDA forbids during a capture, and any copy of memory that has been freed.
 *
 * Each rule names its source:
 *   [API]    CUDA Runtime API reference, under the function of that name
 *   [Guide]  CUDA C++ Programming Guide, "Creating a Graph Using Stream Capture"
 *
 * STUB_CUDA_DEVICES is the number of devices, 1 or 2. Every function that is not defined here succeeds and does
 * nothing: see tools/test_cuda.py.
 */
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { MOST_DEVICES = 2 };
static const size_t MEMORY_OF_A_DEVICE = (size_t)8 << 30;

static pthread_mutex_t tables = PTHREAD_MUTEX_INITIALIZER;
static __thread int current_device;

/* ---- Errors. [API] cudaGetLastError: each thread has its own last error, and reading it resets it. */

static __thread cudaError_t last_error;

static cudaError_t refuse(cudaError_t error) { return last_error = error; }

cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorIllegalAddress: return "an illegal memory access was encountered";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated: return "operation failed due to a previous error during capture";
    case cudaErrorCapturedEvent: return "operation not permitted on an event last recorded in a capturing stream";
    case cudaErrorStreamCaptureIsolation: return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureWrongThread: return "attempt to terminate a thread-local capture from another thread";
    default: return "an error of the stub runtime";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

/* ---- Counters, which the tests read through ctypes. */

atomic_long stub_events_recorded, stub_events_awaited, stub_host_waits;

/* ---- Devices. */

static atomic_bool has_context[MOST_DEVICES];

cudaError_t cudaGetDeviceCount(int *count) {
    const char *wanted = getenv("STUB_CUDA_DEVICES");
    *count = wanted && atoi(wanted) > 1 ? MOST_DEVICES : 1;
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_device;
    return cudaSuccess;
}

/* [API] cudaSetDevice: from CUDA 12 it also initialises the device's primary context. */
cudaError_t cudaSetDevice(int device) {
    current_device = device;
    has_context[device] = true;
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) { return cudaDriverGetVersion(version); }

/* torch divides by several of these when it plans a launch. They are those of compute capability 8.0. */
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .name = "stub",
        .major = 8,
        .totalGlobalMem = MEMORY_OF_A_DEVICE,
        .warpSize = 32,
        .multiProcessorCount = 64,
        .maxThreadsPerBlock = 1024,
        .maxThreadsPerMultiProcessor = 2048,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .regsPerMultiprocessor = 64 << 10,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = 163 << 10,
        .sharedMemPerMultiprocessor = 164 << 10,
    };
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
    switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = 8; break;
    case cudaDevAttrComputeCapabilityMinor: *value = 0; break;
    default: *value = 1024;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) {
    *can = false;
    return cudaSuccess;
}

/* ---- Streams and captures. Streams are never destroyed, since torch keeps a pool of them. */

struct capture {
    unsigned long long id;
    enum cudaStreamCaptureMode mode;
    pthread_t thread;
    int device;
    bool is_open, is_invalid;
    struct capture *older;
};

struct CUstream_st {
    int priority;
    struct capture *_Atomic capture;
};

static struct capture *_Atomic newest_capture;
static __thread enum cudaStreamCaptureMode mode_of_thread = cudaStreamCaptureModeGlobal;

static bool is_default(cudaStream_t stream) {
    return !stream || stream == cudaStreamLegacy || stream == cudaStreamPerThread;
}

static struct capture *capture_of(cudaStream_t stream) {
    struct capture *capture = is_default(stream) ? NULL : stream->capture;
    return capture && capture->is_open ? capture : NULL;
}

/* [Guide] Invalidation: an invalid operation fails, and so does all further use of the capture until it has ended. */
static cudaError_t invalidate(struct capture *capture, cudaError_t error) {
    capture->is_invalid = true;
    return refuse(error);
}

static cudaError_t launch_on(cudaStream_t stream) {
    struct capture *capture = capture_of(stream);
    return capture && capture->is_invalid ? refuse(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

/* [API] cudaThreadExchangeStreamCaptureMode: a call such as cudaMalloc is "potentially unsafe". A thread in the relaxed
 * mode may always make one. Any other may not during a capture of its own that is not relaxed. In the global mode it
 * also may not during another thread's global capture. */
static cudaError_t potentially_unsafe_call(void) {
    cudaError_t error = cudaSuccess;
    for (struct capture *capture = newest_capture; capture; capture = capture->older) {
        if (!capture->is_open || mode_of_thread == cudaStreamCaptureModeRelaxed) continue;
        bool is_forbidden = pthread_equal(capture->thread, pthread_self())
                                ? capture->mode != cudaStreamCaptureModeRelaxed
                                : capture->mode == cudaStreamCaptureModeGlobal && mode_of_thread == capture->mode;
        if (is_forbidden) error = invalidate(capture, cudaErrorStreamCaptureUnsupported);
    }
    return error;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode before = mode_of_thread;
    mode_of_thread = *mode;
    *mode = before;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *least = 0;
    *greatest = -5;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    has_context[current_device] = true;
    *stream = calloc(1, sizeof **stream);
    (*stream)->priority = priority;
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
    *priority = is_default(stream) ? 0 : stream->priority;
    return cudaSuccess;
}

/* [Guide] Prohibited and Unhandled Operations: it is invalid to synchronize or query a stream that is being captured,
 * or a device that has one, whatever the mode. */
cudaError_t cudaStreamQuery(cudaStream_t stream) {
    struct capture *capture = capture_of(stream);
    return capture ? invalidate(capture, cudaErrorStreamCaptureUnsupported) : potentially_unsafe_call();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    stub_host_waits++;
    return cudaStreamQuery(stream);
}

cudaError_t cudaDeviceSynchronize(void) {
    stub_host_waits++;
    cudaError_t error = potentially_unsafe_call();
    for (struct capture *capture = newest_capture; capture; capture = capture->older)
        if (capture->is_open && capture->device == current_device)
            error = invalidate(capture, cudaErrorStreamCaptureUnsupported);
    return error;
}

/* [API] cudaStreamBeginCapture: not on the legacy stream, nor on one that is being captured already. */
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (is_default(stream) || capture_of(stream)) return refuse(cudaErrorStreamCaptureUnsupported);
    struct capture *capture = malloc(sizeof *capture);
    pthread_mutex_lock(&tables);
    struct capture *older = newest_capture;
    *capture = (struct capture){older ? older->id + 1 : 1, mode, pthread_self(), current_device, true, false, older};
    newest_capture = stream->capture = capture;
    pthread_mutex_unlock(&tables);
    return cudaSuccess;
}

/* [API] cudaStreamEndCapture: an invalidated capture gives no graph. Unless it is relaxed, its own thread must end it. */
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    struct capture *capture = capture_of(stream);
    *graph = NULL;
    if (!capture) return refuse(cudaErrorIllegalState);
    if (capture->mode != cudaStreamCaptureModeRelaxed && !pthread_equal(capture->thread, pthread_self()))
        return invalidate(capture, cudaErrorStreamCaptureWrongThread);
    capture->is_open = false;
    if (capture->is_invalid) return refuse(cudaErrorStreamCaptureInvalidated);
    *graph = (cudaGraph_t)capture;
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    struct capture *capture = capture_of(stream);
    *status = !capture              ? cudaStreamCaptureStatusNone
              : capture->is_invalid ? cudaStreamCaptureStatusInvalidated
                                    : cudaStreamCaptureStatusActive;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    struct capture *capture = capture_of(stream);
    if (id) *id = capture ? capture->id : 0;
    if (graph) *graph = (cudaGraph_t)capture;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

/* torch warns of a graph that has no node. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    *executable = (cudaGraphExec_t)graph;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph, unsigned long long flags) {
    return cudaGraphInstantiate(executable, graph, flags);
}

/* ---- Events. [Guide] Cross-stream Dependencies and Events: one that is recorded in a capture is a part of it. */

struct CUevent_st {
    struct capture *capture;
    bool is_recorded;
};

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    *event = calloc(1, sizeof **event);
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    stub_events_recorded++;
    *event = (struct CUevent_st){capture_of(stream), true};
    return launch_on(stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

/* A stream that waits for a captured event joins the capture. [Guide] Prohibited and Unhandled Operations: one that is
 * being captured may not wait for an event from outside, unless it says that the event is external. */
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    stub_events_awaited++;
    struct capture *own = capture_of(stream);
    if (own && event->is_recorded && event->capture != own && !(flags & cudaEventWaitExternal))
        return invalidate(own, cudaErrorStreamCaptureIsolation);
    if (event->capture && event->capture->is_open && !is_default(stream)) stream->capture = event->capture;
    return launch_on(stream);
}

/* [Guide] Prohibited and Unhandled Operations: a captured event cannot be synchronized or queried. */
cudaError_t cudaEventQuery(cudaEvent_t event) {
    if (event->capture && event->capture->is_open) return invalidate(event->capture, cudaErrorCapturedEvent);
    return potentially_unsafe_call();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    stub_host_waits++;
    return cudaEventQuery(event);
}

/* ---- Memory. An address is never used twice, so that a freed one can be told for good. */

struct allocation {
    char *start;
    size_t size;
    int device;
    bool is_freed;
    struct allocation *older;
};

static struct allocation *_Atomic newest_allocation;
static atomic_size_t allocated[MOST_DEVICES];

static struct allocation *allocation_at(const void *address) {
    struct allocation *each = newest_allocation;
    while (each && (uintptr_t)address - (uintptr_t)each->start >= each->size) each = each->older;
    return each;
}

bool stub_is_freed(const void *address) {
    struct allocation *allocation = allocation_at(address);
    return allocation && allocation->is_freed;
}

cudaError_t cudaMalloc(void **address, size_t size) {
    if (potentially_unsafe_call()) return last_error;
    if (allocated[current_device] + size > MEMORY_OF_A_DEVICE) return refuse(cudaErrorMemoryAllocation);
    has_context[current_device] = true;
    allocated[current_device] += size;
    *address = mmap(NULL, size + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    struct allocation *allocation = malloc(sizeof *allocation);
    pthread_mutex_lock(&tables);
    *allocation = (struct allocation){*address, size, current_device, false, newest_allocation};
    newest_allocation = allocation;
    pthread_mutex_unlock(&tables);
    return cudaSuccess;
}

cudaError_t cudaFree(void *address) {
    if (potentially_unsafe_call()) return last_error;
    struct allocation *allocation = allocation_at(address);
    if (allocation) {
        allocation->is_freed = true;
        allocated[allocation->device] -= allocation->size;
        madvise(allocation->start, allocation->size, MADV_DONTNEED);
    }
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    *total = MEMORY_OF_A_DEVICE;
    *available = *total - allocated[current_device];
    return cudaSuccess;
}

cudaError_t cudaHostAlloc(void **address, size_t size, unsigned flags) {
    *address = malloc(size);
    return potentially_unsafe_call();
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *address) {
    struct allocation *allocation = allocation_at(address);
    *attributes = (struct cudaPointerAttributes){
        .type = allocation ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered,
        .device = allocation ? allocation->device : 0,
    };
    return cudaSuccess;
}

/* [Guide]: work that is put into a stream which is being captured is not run. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t stream) {
    if (stub_is_freed(to) || stub_is_freed(from)) return refuse(cudaErrorIllegalAddress);
    if (!capture_of(stream)) memmove(to, from, size);
    return launch_on(stream);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
    if (!capture_of(stream)) memset(to, value, size);
    return launch_on(stream);
}

/* ---- Launches. nvcc turns `kernel<<<...>>>()` into a push, a pop and a launch. */

static __thread cudaStream_t stream_of_launch;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    stream_of_launch = stream;
    return cudaSuccess;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *stream = stream_of_launch;
    return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **args, size_t shared, cudaStream_t stream) {
    return launch_on(stream);
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **args, size_t shared,
                             cudaStream_t stream) {
    return launch_on(stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
    *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 80, .binaryVersion = 80};
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int threads,
                                                                   size_t shared, unsigned flags) {
    *blocks = 1;
    return cudaSuccess;
}

/* ---- The driver and cuBLAS, as far as torch looks at what they give back. */

static int succeed(void) { return 0; }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *result) {
    void *found = dlsym(RTLD_DEFAULT, name);
    *function = found ? found : (void *)succeed;
    if (result) *result = cudaDriverEntryPointSuccess;
    return cudaSuccess;
}

int cuInit(unsigned flags) { return 0; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context[device];
    return 0;
}

int cuCtxGetCurrent(void **context) {
    *context = &has_context[current_device];
    return 0;
}

int cublasLtCreate(void **handle) {
    *handle = malloc(1);
    return 0;
}

/* It allocates on the device, which is why a capture needs a warm-up. */
int cublasCreate_v2(void **handle) { return cublasLtCreate(handle) || potentially_unsafe_call(); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}
