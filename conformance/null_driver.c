/* Two GPUs that compute nothing, for the CUDA build of torch on a machine that has none.
 *
 * Memory is the host's, and a kernel launch succeeds without running. Everything that torch does on the host
 * still happens, and that is where it looks at devices. null_driver.py adds a function that only reports
 * success for every other name that torch imports from CUDA's libraries.
 *
 * The environment gives the card: see `environment` in null_driver.py.
 *
 * Types are spelled as the ABI sees them wherever that saves a header. */
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h>

static __thread int current_device;
static size_t bytes_in_use;
static int succeed(void) { return 0; }
static long setting(const char *name) { return atol(getenv(name)); }

#define MAJOR setting("NULL_DRIVER_MAJOR")
#define MINOR setting("NULL_DRIVER_MINOR")
#define PROCESSORS setting("NULL_DRIVER_PROCESSORS")
#define THREADS setting("NULL_DRIVER_THREADS")
#define CAPACITY setting("NULL_DRIVER_CAPACITY")
#define LARGEST_COPY setting("NULL_DRIVER_LARGEST_COPY")
#define PAGE 4096

#define GIVES(name, type, value) int name(type *out) { *out = (type)(value); return 0; }

GIVES(cudaGetDeviceCount, int, 2)
GIVES(cudaGetDevice, int, current_device)
GIVES(cudaDriverGetVersion, int, 13000)
GIVES(cudaRuntimeGetVersion, int, 13000)
GIVES(cudaDeviceCanAccessPeer, int, 1)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
GIVES(cuCtxGetCurrent, long, 1)
GIVES(cuModuleGetFunction, long, 1)
GIVES(cublasCreate_v2, long, malloc(1))
GIVES(cublasLtCreate, long, malloc(1))
GIVES(cusolverDnCreate, long, 1)
GIVES(cusparseCreate, long, 1)
GIVES(cudaStreamCreateWithPriority, long, malloc(1))
GIVES(cudaEventCreateWithFlags, long, malloc(1))
int cudaSetDevice(int device) { current_device = device; return 0; }
int cudaStreamIsCapturing(void *stream, int *status) { *status = 0; return 0; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { *status = 0; return 0; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { *least = 0; *greatest = -3; return 0; }
int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) { *flags = 0; *active = 1; return 0; }

int cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
  *out = (struct cudaDeviceProp){
      .name = "null", .major = MAJOR, .minor = MINOR, .totalGlobalMem = CAPACITY, .warpSize = 32,
      .multiProcessorCount = PROCESSORS, .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = THREADS,
      .maxBlocksPerMultiProcessor = 32, .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {2147483647, 65535, 65535}, .sharedMemPerBlock = 49152,
      .sharedMemPerBlockOptin = 166912, .sharedMemPerMultiprocessor = 167936, .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536};
  return 0;
}

int cudaDeviceGetAttribute(int *out, enum cudaDeviceAttr attribute, int device) {
  *out = attribute == cudaDevAttrComputeCapabilityMajor   ? MAJOR
         : attribute == cudaDevAttrComputeCapabilityMinor ? MINOR
         : attribute == cudaDevAttrMultiProcessorCount    ? PROCESSORS
                                                          : 65535;
  return 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes *out) {
  int version = 10 * MAJOR + MINOR;
  *out = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **out, unsigned version, long flags, int *status) {
  void *own = dlsym(RTLD_DEFAULT, name);
  *out = own ? own : (void *)succeed;
  if (status) *status = 0;
  return 0;
}

/* Pages that read as zeros, and take no memory until they are written. The page before them holds their size. */
static int map_pages(void **out, size_t size) {
  char *start = mmap(0, PAGE + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  *(size_t *)start = size;
  *out = start + PAGE;
  return 0;
}

int cudaMalloc(void **out, size_t size) {
  if (bytes_in_use + size > CAPACITY || map_pages(out, size)) return cudaErrorMemoryAllocation;
  __atomic_add_fetch(&bytes_in_use, size, __ATOMIC_RELAXED);
  return 0;
}

int cudaFree(char *memory) {
  if (!memory) return 0;
  size_t size = *(size_t *)(memory - PAGE);
  __atomic_sub_fetch(&bytes_in_use, size, __ATOMIC_RELAXED);
  return munmap(memory - PAGE, PAGE + size);
}

int cudaHostAlloc(void **out, size_t size) { return map_pages(out, size); }
int cudaMemGetInfo(size_t *available, size_t *total) { *total = CAPACITY; *available = *total - bytes_in_use; return 0; }
int cudaMemcpy(void *to, const void *from, size_t size) { if (size <= LARGEST_COPY) memmove(to, from, size); return 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return cudaMemcpy(to, from, size); }
int cudaPointerGetAttributes(struct cudaPointerAttributes *out) { memset(out, 0, sizeof *out); return 0; }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *results, int *found) {
  *found = 1;
  return 0;
}

int cufftXtMakePlanMany(int plan, int rank, void *sizes, void *in, long in_stride, long in_distance, int in_type,
                        void *out, long out_stride, long out_distance, int out_type, long batch,
                        size_t *workspace) {
  *workspace = 0;
  return 0;
}

int nvrtcVersion(int *major, int *minor) { *major = 13; *minor = 0; return 0; }
int nvrtcGetCUBINSize(void *program, size_t *size) { *size = 1; return 0; }
int nvrtcGetPTXSize(void *program, size_t *size) { *size = 1; return 0; }

/* cuDNN plans its work on the device, so it cannot be emptied out. It refuses to start instead. */
int cudnnCreate(void) { return 1001; }

/* NCCL succeeds without a word to any other rank, so what is left is torch's checks of the arguments. */
GIVES(ncclGetVersion, int, 23000)
GIVES(ncclCommInitRankConfig, long, 1)
int ncclCommGetAsyncError(void *communicator, int *error) { *error = 0; return 0; }
