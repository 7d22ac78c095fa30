// A stand-in for CUDA's runtime and driver, cuBLAS and NCCL. It describes a GPU, logs what it is
// asked to do, and runs nothing. Entry points that are not here do nothing and succeed.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// The GPU is chosen by NULL_GPU, and their number by NULL_GPUS.

typedef struct {
  const char *key, *name;
  int capability, multiprocessors, threads, shared_memory;
  size_t gib;
} Model;

static const Model MODELS[] = {
    {"A100", "NVIDIA A100-SXM4-40GB", 80, 108, 2048, 166912, 39},
    {"H100", "NVIDIA H100 80GB HBM3", 90, 132, 2048, 232448, 79},
    {"RTX4090", "NVIDIA GeForce RTX 4090", 89, 128, 1536, 101376, 23},
    {"T4", "Tesla T4", 75, 40, 1024, 65536, 15},
};

static const Model *model(void) {
  static const Model *chosen;
  for (size_t i = 0; !chosen && i < sizeof MODELS / sizeof *MODELS; i++)
    if (!strcmp(MODELS[i].key, getenv("NULL_GPU"))) chosen = &MODELS[i];
  return chosen;
}

static __thread int current_device;

#define ANSWER(value, answer) return *(value) = (answer), 0

cudaError_t cudaGetDeviceCount(int *count) { ANSWER(count, atoi(getenv("NULL_GPUS"))); }
cudaError_t cudaGetDevice(int *device) { ANSWER(device, current_device); }
cudaError_t cudaSetDevice(int device) { ANSWER(&current_device, device); }
cudaError_t cudaDriverGetVersion(int *version) { ANSWER(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { ANSWER(version, CUDART_VERSION); }
const char *cudaGetErrorString(cudaError_t error) { return "an error of the null GPU"; }
const char *cudaGetErrorName(cudaError_t error) { return "null"; }
int cuDeviceGet(int *device, int ordinal) { ANSWER(device, ordinal); }
int cuCtxGetDevice(int *device) { ANSWER(device, current_device); }
int ncclGetVersion(int *version) { ANSWER(version, 22705); }

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  const Model *gpu = model();
  *properties = (struct cudaDeviceProp){
      .major = gpu->capability / 10,
      .minor = gpu->capability % 10,
      .totalGlobalMem = gpu->gib << 30,
      .multiProcessorCount = gpu->multiprocessors,
      .warpSize = 32,
      .maxThreadsPerBlock = 1024,
      .maxThreadsPerMultiProcessor = gpu->threads,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535},
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = gpu->shared_memory,
      .sharedMemPerMultiprocessor = gpu->shared_memory + 1024,
      .l2CacheSize = 40 << 20,
      .unifiedAddressing = 1,
      .clockRate = 1410000,
      .memoryClockRate = 1215000,
      .memoryBusWidth = 5120,
  };
  strcpy(properties->name, gpu->name);
  return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  struct cudaDeviceProp gpu;
  cudaGetDeviceProperties(&gpu, device);
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock: ANSWER(value, gpu.maxThreadsPerBlock);
    case cudaDevAttrMaxBlockDimX: ANSWER(value, gpu.maxThreadsDim[0]);
    case cudaDevAttrMaxBlockDimY: ANSWER(value, gpu.maxThreadsDim[1]);
    case cudaDevAttrMaxGridDimX: ANSWER(value, gpu.maxGridSize[0]);
    case cudaDevAttrMaxGridDimY: ANSWER(value, gpu.maxGridSize[1]);
    case cudaDevAttrMaxGridDimZ: ANSWER(value, gpu.maxGridSize[2]);
    case cudaDevAttrWarpSize: ANSWER(value, gpu.warpSize);
    case cudaDevAttrMaxRegistersPerBlock: ANSWER(value, gpu.regsPerBlock);
    case cudaDevAttrMaxRegistersPerMultiprocessor: ANSWER(value, gpu.regsPerMultiprocessor);
    case cudaDevAttrClockRate: ANSWER(value, gpu.clockRate);
    case cudaDevAttrMemoryClockRate: ANSWER(value, gpu.memoryClockRate);
    case cudaDevAttrGlobalMemoryBusWidth: ANSWER(value, gpu.memoryBusWidth);
    case cudaDevAttrMultiProcessorCount: ANSWER(value, gpu.multiProcessorCount);
    case cudaDevAttrMaxThreadsPerMultiProcessor: ANSWER(value, gpu.maxThreadsPerMultiProcessor);
    case cudaDevAttrComputeCapabilityMajor: ANSWER(value, gpu.major);
    case cudaDevAttrComputeCapabilityMinor: ANSWER(value, gpu.minor);
    case cudaDevAttrMaxSharedMemoryPerBlock: ANSWER(value, gpu.sharedMemPerBlock);
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: ANSWER(value, gpu.sharedMemPerBlockOptin);
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: ANSWER(value, gpu.sharedMemPerMultiprocessor);
    default: ANSWER(value, 0);
  }
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
  return cudaDeviceGetAttribute(value, attribute, device);  // both number them alike
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  ANSWER(active, 1);
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (result) *result = !*function;
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  return cudaGetDriverEntryPoint(name, function, flags, result);
}

// The log has a line for each request: its kind, and then its details.

static FILE *log_file;

void null_log_to(const char *path) {
  if (log_file) fclose(log_file);
  log_file = path ? fopen(path, "w") : NULL;
}

#define LOG(...) (log_file ? fprintf(log_file, __VA_ARGS__) : 0)

// Memory. The device's is address space that only small copies ever touch. What the host sends it
// can read back, as DDP needs to, until a kernel is launched. From then on it reads zeros.

enum { SMALL_COPY = 1 << 20 };
static bool has_launched;

static cudaError_t reserve(void **pointer, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *pointer = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0);
  return *pointer == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes) {
  LOG("allocation %d %zu\n", current_device, bytes);
  return reserve(pointer, bytes);
}

cudaError_t cudaHostAlloc(void **pointer, size_t bytes, unsigned flags) {
  LOG("pinning %zu\n", bytes);
  return reserve(pointer, bytes);
}

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  ANSWER(free, *total = model()->gib << 30);
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  bool is_up = kind == cudaMemcpyHostToDevice, is_down = kind == cudaMemcpyDeviceToHost;
  LOG("%s %zu\n", is_up ? "upload" : is_down ? "download" : "copy", bytes);
  if (is_up) has_launched = false;
  if (bytes < SMALL_COPY && !has_launched)
    memmove(to, from, bytes);
  else if (is_down)
    memset(to, 0, bytes);
  return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  LOG("sync copy\n");
  return cudaMemcpyAsync(to, from, bytes, kind, NULL);
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, const void *pointer) {
  ANSWER(attributes, (struct cudaPointerAttributes){0});
}

int cuPointerGetAttribute(void **value, int attribute, void *pointer) { ANSWER(value, pointer); }

// Streams and events.

static bool is_hanging;

void null_hang(void) { is_hanging = true; }  // nothing that is queued will ever finish

cudaError_t cudaEventQuery(cudaEvent_t event) { return is_hanging ? cudaErrorNotReady : 0; }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return LOG("sync stream\n"), 0; }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return LOG("sync event\n"), 0; }
cudaError_t cudaDeviceSynchronize(void) { return LOG("sync device\n"), 0; }
cudaError_t cudaEventCreate(cudaEvent_t *event) { ANSWER(event, malloc(1)); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { ANSWER(event, malloc(1)); }
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) { ANSWER(ms, 20); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  ANSWER(stream, aligned_alloc(64, 64));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  ANSWER(greatest, -5);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  ANSWER(status, cudaStreamCaptureStatusNone);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies, size_t *count) {
  ANSWER(status, cudaStreamCaptureStatusNone);
}

// Kernels: torch's own, which register their names at load time, and Triton's.

enum { SLOT_BITS = 19, SLOTS = 1 << SLOT_BITS };
typedef struct {
  const void *function;
  const char *name;
} Kernel;
static Kernel kernels[SLOTS];

static Kernel *find_kernel(const void *function) {
  size_t slot = (size_t)function * 0x9E3779B97F4A7C15ull >> (64 - SLOT_BITS);
  while (kernels[slot].function && kernels[slot].function != function) slot = (slot + 1) % SLOTS;
  return &kernels[slot];
}

static int launch(const char *name) {
  has_launched = true;
  return LOG("launch %s\n", name), 0;
}

void **__cudaRegisterFatBinary(void *binary) {
  static void *handle;
  return &handle;
}

void __cudaRegisterFunction(void **handle, const char *function, char *symbol, const char *name) {
  *find_kernel(function) = (Kernel){function, name};
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_memory, cudaStream_t stream) {
  return launch(find_kernel(function)->name);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function,
                                void **arguments) {
  return launch(find_kernel(function)->name);
}

int cuModuleGetFunction(char **function, void *module, const char *name) {
  ANSWER(function, strdup(name));
}

int cuLaunchKernel(const char *function) { return launch(function); }
int cuLaunchKernelEx(void *config, const char *function) { return launch(function); }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  *attributes = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .numRegs = 32};
  attributes->ptxVersion = attributes->binaryVersion = model()->capability;
  return 0;
}

int cuFuncGetAttribute(int *value, int attribute, void *function) {
  enum { MAX_THREADS_PER_BLOCK = 0, REGISTERS = 4 };
  ANSWER(value, attribute == MAX_THREADS_PER_BLOCK ? 1024 : attribute == REGISTERS ? 32 : 0);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function,
                                                                   int threads, size_t shared_memory,
                                                                   unsigned flags) {
  ANSWER(blocks, 2);
}

// Calls that only have to hand out something that is not null.

#define HANDS_OUT(name) \
  int name(void **handle) { ANSWER(handle, malloc(8)); }

HANDS_OUT(cuCtxGetCurrent)
HANDS_OUT(cuDevicePrimaryCtxRetain)
HANDS_OUT(cuModuleLoad)
HANDS_OUT(cuModuleLoadData)
HANDS_OUT(cublasCreate_v2)
HANDS_OUT(cublasLtMatmulDescCreate)
HANDS_OUT(cublasLtMatmulPreferenceCreate)
HANDS_OUT(cublasLtMatrixLayoutCreate)

// Matrix products.

#define LAUNCHES(name) \
  int name(void) { return launch(#name); }

LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasSgemm_v2)

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *product, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  ANSWER(found, 1);
}

// Collectives. No data passes between ranks: each hears from the others what it said itself.

static const size_t TYPE_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};  // by ncclDataType_t

int ncclCommInitRankConfig(int **ranks, int count) {
  *ranks = malloc(sizeof count);
  ANSWER(*ranks, count);
}

int ncclCommGetAsyncError(void *ranks, int *error) { ANSWER(error, 0); }

int ncclAllReduce(const void *from, void *to, size_t count, int type) {
  return LOG("collective all-reduce %zu\n", count * TYPE_BYTES[type]), 0;
}

int ncclAllGather(const void *from, char *to, size_t count, int type, const int *ranks) {
  size_t bytes = count * TYPE_BYTES[type];
  for (int rank = 0; rank < *ranks && bytes < SMALL_COPY; rank++)
    memmove(to + rank * bytes, from, bytes);
  return LOG("collective all-gather %zu\n", bytes * *ranks), 0;
}
