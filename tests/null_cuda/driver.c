// Copyright the seatrial contributors
// SPDX-License-Identifier: MIT-0
//
// A CUDA driver, runtime, cuBLAS and NCCL that accept every call and compute nothing. See docs/testing.md.
//
// This file has the calls whose answers torch reads, and those that are counted. For each other call,
// __init__.py writes a stub that returns 0, which means success in all four libraries. A function here declares only
// the leading arguments that it uses: the caller removes the arguments, so the rest do no harm.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#define KIB 1024L
#define MIB (1024 * KIB)
#define ADD(counter, amount) __atomic_add_fetch(&(counter), (amount), __ATOMIC_RELAXED)
// Gives an already defined function a second name.
#define ALSO(name, function) extern __typeof__(function) name __attribute__((alias(#function)))

enum { MOST_GPUS = 64, MOST_BLOCKS = 1 << 16, VERSION = 13000, CAPABILITY = 9 };
static const size_t CAPACITY = 81090 * MIB, LARGEST_COPY = MIB;

// ---- Counters, of this process. In Python: ctypes.c_long.in_dll(ctypes.CDLL(None), "null_cuda_waits").value

long null_cuda_launches, null_cuda_blas_calls, null_cuda_copies, null_cuda_waits;
long null_cuda_collectives, null_cuda_collective_bytes;

static int launch(void) { ADD(null_cuda_launches, 1); return 0; }
ALSO(cudaLaunchKernel, launch);  // ATen's kernels
ALSO(__cudaLaunchKernel, launch);
ALSO(cudaLaunchKernelExC, launch);
ALSO(cudaLaunchCooperativeKernel, launch);
ALSO(cudaGraphLaunch, launch);
ALSO(cuLaunchKernel, launch);  // Triton's and Inductor's
ALSO(cuLaunchKernelEx, launch);
ALSO(cuLaunchCooperativeKernel, launch);

// The stubs of cuBLAS's arithmetic call this.
int null_cuda_blas(void) { ADD(null_cuda_blas_calls, 1); return launch(); }

static int wait_for_device(void) { ADD(null_cuda_waits, 1); return 0; }
ALSO(cudaDeviceSynchronize, wait_for_device);
ALSO(cudaStreamSynchronize, wait_for_device);
ALSO(cudaEventSynchronize, wait_for_device);
ALSO(cuCtxSynchronize, wait_for_device);
ALSO(cuStreamSynchronize, wait_for_device);
ALSO(cuEventSynchronize, wait_for_device);

// ---- Devices

static __thread int current;  // Each thread has its own current device.
static pid_t owner;           // The process that first used CUDA.

// As with the real driver, a child of fork() cannot use what its parent began.
static int begin(void) {
    if (!owner) owner = getpid();
    return owner == getpid() ? cudaSuccess : cudaErrorInitializationError;
}
ALSO(cuInit, begin);

int cudaGetDeviceCount(int *count) { *count = atoi(getenv("NULL_CUDA_GPUS") ?: "0"); return begin(); }
int cudaGetDevice(int *device) { *device = current; return begin(); }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
ALSO(cuDeviceGetCount, cudaGetDeviceCount);
ALSO(cuCtxGetDevice, cudaGetDevice);

int cudaSetDevice(int device) {
    int count, error = cudaGetDeviceCount(&count);
    if (device < 0 || device >= count) return cudaErrorInvalidDevice;
    current = device;
    return error;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = 0;
    *active = owner == getpid();
    return 0;
}

static const struct cudaDeviceProp H100 = {
    .name = "NVIDIA H100 80GB HBM3", .major = CAPABILITY, .multiProcessorCount = 132, .warpSize = 32,
    .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64}, .maxGridSize = {0x7fffffff, 0xffff, 0xffff},
    .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 * KIB, .sharedMemPerBlockOptin = 227 * KIB, .sharedMemPerMultiprocessor = 228 * KIB,
    .l2CacheSize = 50 * MIB, .memoryBusWidth = 5120, .unifiedAddressing = 1,
};

int cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = H100;
    properties->totalGlobalMem = CAPACITY;
    properties->uuid.bytes[0] = device + 1;
    properties->pciBusID = 0x18 + device;
    return begin();
}

static int attribute(enum cudaDeviceAttr which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return H100.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return H100.maxGridSize[1];
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return H100.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrGlobalMemoryBusWidth: return H100.memoryBusWidth;
    case cudaDevAttrClockRate: return 1980000;  // kHz
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 0;
    }
}
int cudaDeviceGetAttribute(int *value, int which) { *value = attribute(which); return 0; }
ALSO(cuDeviceGetAttribute, cudaDeviceGetAttribute);  // The driver numbers the attributes as the runtime does.

int cudaDriverGetVersion(int *version) { *version = VERSION; return 0; }
ALSO(cudaRuntimeGetVersion, cudaDriverGetVersion);
ALSO(cuDriverGetVersion, cudaDriverGetVersion);

// torch looks up some of the driver's functions by name.
static int succeed(void) { return 0; }
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version, long flags, int *status) {
    *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
    if (status) *status = cudaDriverEntryPointSuccess;
    return 0;
}

// ---- Memory. A mapping takes no RAM until it is written, and kernels write nothing, so 80 GB cost next to nothing.

enum { ON_HOST = -1 };
static struct block { char *start; size_t size; int device; } blocks[MOST_BLOCKS];
static int block_count;
static size_t used[MOST_GPUS];
static pthread_mutex_t memory_lock = PTHREAD_MUTEX_INITIALIZER;

static int map(void **start, size_t size, int device) {
    int error = cudaErrorMemoryAllocation;
    pthread_mutex_lock(&memory_lock);
    if (block_count < MOST_BLOCKS && (device == ON_HOST || used[device] + size <= CAPACITY)) {
        *start = mmap(NULL, size ?: 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
        if (*start != MAP_FAILED) {
            blocks[block_count++] = (struct block){*start, size ?: 1, device};
            if (device != ON_HOST) used[device] += size ?: 1;
            error = cudaSuccess;
        }
    }
    pthread_mutex_unlock(&memory_lock);
    return error;
}

// The caller holds the lock.
static struct block *block_at(const char *address) {
    for (struct block *block = blocks; block < blocks + block_count; block++)
        if (block->start <= address && address < block->start + block->size) return block;
    return NULL;
}

// With --exclusive, a device belongs to the first process that allocates on it, until that process ends.
static int claim(int device) {
    static int claimed[MOST_GPUS];
    const char *folder = getenv("NULL_CUDA_LOCKS");
    if (!folder || claimed[device]) return 1;
    char path[4096];
    snprintf(path, sizeof path, "%s/gpu%d.lock", folder, device);
    int file = open(path, O_CREAT | O_RDWR | O_CLOEXEC, 0600);
    if (flock(file, LOCK_EX | LOCK_NB) == 0) claimed[device] = 1;
    else close(file);
    return claimed[device];
}

int cudaMalloc(void **start, size_t size) {
    return claim(current) ? map(start, size, current) : cudaErrorDevicesUnavailable;
}
int cudaHostAlloc(void **start, size_t size) { return map(start, size, ON_HOST); }
int cudaMemGetInfo(size_t *left, size_t *total) { *left = CAPACITY - used[current]; *total = CAPACITY; return 0; }

int cudaFree(void *start) {
    pthread_mutex_lock(&memory_lock);
    struct block *block = block_at(start);
    if (block) {
        munmap(block->start, block->size);
        if (block->device != ON_HOST) used[block->device] -= block->size;
        *block = blocks[--block_count];
    }
    pthread_mutex_unlock(&memory_lock);
    return block ? wait_for_device() : 0;  // The real one waits for all the work in flight.
}
ALSO(cudaFreeHost, cudaFree);

int cudaPointerGetAttributes(struct cudaPointerAttributes *answer, const void *address) {
    *answer = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered, .device = current};
    pthread_mutex_lock(&memory_lock);
    struct block *block = block_at(address);
    if (block) answer->type = block->device == ON_HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    if (block && block->device != ON_HOST) answer->device = block->device;
    pthread_mutex_unlock(&memory_lock);
    return 0;
}
// Triton asks only for the device's address of a pointer, which is the pointer.
int cuPointerGetAttribute(void **answer, int which, void *address) { *answer = address; return 0; }

// Small copies are real, so that a size or a flag survives a trip to the device. Large ones would fill the RAM.
// torch follows a blocking copy with cudaStreamSynchronize, which counts the wait.
int cudaMemcpyAsync(void *to, const void *from, size_t size) {
    ADD(null_cuda_copies, 1);
    if (size <= LARGEST_COPY) memmove(to, from, size);
    return 0;
}
int cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (kind != cudaMemcpyDeviceToDevice) wait_for_device();
    return cudaMemcpyAsync(to, from, size);
}

// ---- Streams, events, modules and cuBLAS's descriptors: nobody looks inside a handle, so a fresh number will do.

static int new_handle(long *handle) { static long last = 4096; *handle = ADD(last, 64); return 0; }
ALSO(cudaEventCreate, new_handle); ALSO(cudaEventCreateWithFlags, new_handle);
ALSO(cudaStreamCreate, new_handle); ALSO(cudaStreamCreateWithFlags, new_handle);
ALSO(cudaStreamCreateWithPriority, new_handle);
ALSO(cuCtxGetCurrent, new_handle); ALSO(cuDevicePrimaryCtxRetain, new_handle);
ALSO(cuModuleLoad, new_handle); ALSO(cuModuleLoadData, new_handle); ALSO(cuModuleLoadDataEx, new_handle);
ALSO(cuModuleGetFunction, new_handle); ALSO(__cudaGetKernel, new_handle);
ALSO(cublasCreate_v2, new_handle); ALSO(cublasLtMatmulDescCreate, new_handle);
ALSO(cublasLtMatmulPreferenceCreate, new_handle); ALSO(cublasLtMatrixLayoutCreate, new_handle);

// For questions about a handle whose answer is "none" or "the default".
static int answer_zero(void *handle, int *answer) { *answer = 0; return 0; }
ALSO(cudaStreamIsCapturing, answer_zero); ALSO(cudaStreamGetCaptureInfo, answer_zero);
ALSO(cublasGetMathMode, answer_zero); ALSO(ncclCommGetAsyncError, answer_zero);

int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 50; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -5; return 0; }

// One algorithm suits every product.
int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
    *found = 1;
    return 0;
}

// ---- Kernels

void *__cudaRegisterFatBinary(void *binary) { return binary; }

// kernel<<<grid, block>>>() compiles to a push of its sizes, and a pop inside the kernel's host function.
struct sizes { unsigned x, y, z; };
static __thread struct { struct sizes grid, block; size_t shared; void *stream; } pushed;
int __cudaPushCallConfiguration(struct sizes grid, struct sizes block, size_t shared, void *stream) {
    pushed = (__typeof__(pushed)){grid, block, shared, stream};
    return 0;
}
int __cudaPopCallConfiguration(struct sizes *grid, struct sizes *block, size_t *shared, void **stream) {
    *grid = pushed.grid, *block = pushed.block, *shared = pushed.shared, *stream = pushed.stream;
    return 0;
}

// Every kernel is modest. Callers divide by these numbers, so they must not be 0.
int cudaFuncGetAttributes(struct cudaFuncAttributes *answer) {
    *answer = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .binaryVersion = 10 * CAPABILITY, .ptxVersion = 10 * CAPABILITY};
    return 0;
}
int cuFuncGetAttribute(int *value, int which) {
    enum { MOST_THREADS = 0, REGISTERS = 4 };
    *value = which == MOST_THREADS ? 1024 : which == REGISTERS ? 32 : 0;
    return 0;
}
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *count) { *count = 2; return 0; }
ALSO(cudaOccupancyMaxActiveBlocksPerMultiprocessor, cuOccupancyMaxActiveBlocksPerMultiprocessor);
ALSO(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, cuOccupancyMaxActiveBlocksPerMultiprocessor);

// ---- NCCL. No rank talks to another. A collective's bytes are those of its larger buffer.

struct group { int ranks; };
int ncclGetUniqueId(char *id) { memset(id, 1, 128); return 0; }
int ncclCommInitRankConfig(struct group **group, int ranks) {
    *group = malloc(sizeof **group);
    (*group)->ranks = ranks;
    return 0;
}
ALSO(ncclCommInitRank, ncclCommInitRankConfig);
// A part cannot learn its size without the other ranks, so it is given that of the whole.
int ncclCommSplit(struct group *whole, int colour, int key, struct group **part) {
    *part = colour < 0 ? NULL : whole;
    return 0;
}

// By ncclDataType_t: signed and unsigned integers of 8, 32 and 64 bits; half, float, double, bfloat16; then float8s.
static size_t width(unsigned type) { return type < 10 ? (size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2}[type] : 1; }
static int collective(size_t count, int type) {
    ADD(null_cuda_collectives, 1);
    ADD(null_cuda_collective_bytes, count * width(type));
    return 0;
}

int ncclAllReduce(void *from, void *to, size_t count, int type) { return collective(count, type); }
int ncclBcast(void *buffer, size_t count, int type) { return collective(count, type); }
ALSO(ncclReduce, ncclAllReduce); ALSO(ncclBroadcast, ncclAllReduce);
ALSO(ncclSend, ncclBcast); ALSO(ncclRecv, ncclBcast);
int ncclReduceScatter(void *from, void *to, size_t count, int type, int operation, struct group *group) {
    return collective(count * group->ranks, type);
}
int ncclAlltoAll(void *from, void *to, size_t count, int type, struct group *group) {
    return collective(count * group->ranks, type);
}
// A small gather answers as if all ranks had sent the same: DDP compares the ranks' shapes in this way.
int ncclAllGather(char *from, char *to, size_t count, int type, struct group *group) {
    size_t size = count * width(type);
    for (int rank = 0; size < 4 * KIB && rank < group->ranks; rank++) memmove(to + rank * size, from, size);
    return collective(count * group->ranks, type);
}
