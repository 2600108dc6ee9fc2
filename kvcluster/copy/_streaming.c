// The host's form of the page kernel in kernels.cu. host_copy.py checks every bound.
//
// The C library bypasses the cache only for copies of many megabytes, and a page comes in pieces
// of a few kilobytes. An ordinary store first reads the line that it replaces, so such pieces move
// at about half the speed of one large memcpy. Here they take streaming stores, and go four at a
// time, since a core prefetches within each 4 KiB page on its own.

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <string.h>
#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
  LINE = 64,
  LANES = 4,
  STRIDE_BYTES = 512,  // of one lane at a time: AMD's cores are 3 times slower with single lines
  PREFETCH_BYTES = 256,
  MIN_STREAMED_BYTES = 256,
  MAX_LANE_BYTES = 32 << 10,
  TURN_BYTES = 1 << 20,  // what a thread takes at a time, so that a slow one delays nobody
  MAX_THREADS = 16,
};

// As in kernels.cu.
typedef struct {
  int64_t address, block_stride, token_stride, head_stride;
  int64_t tokens, heads, piece_bytes;
  int64_t page_offset, page_token_stride, page_head_stride;
} Plane;

typedef struct {
  int64_t offset, block;
} Page;

typedef struct {
  char* pool;
  const Plane* planes;
  const Page* pages;
  int64_t num_planes, num_blocks;  // a block is one plane of one page
  int64_t blocks_per_turn;
  int to_pool, streams;
  atomic_int_fast64_t next_block;
} Job;

// Copies that wait for company. Each is of whole lines, and its destination starts at one.
typedef struct {
  int count;
  char* to[LANES];
  const char* from[LANES];
  size_t size[LANES];
} Lanes;

#ifdef __SSE2__

static inline void stream_line(char* to, const char* from) {
  const __m128i* source = (const __m128i*)from;
  __m128i* destination = (__m128i*)to;
  __builtin_prefetch((const void*)((uintptr_t)from + PREFETCH_BYTES));
  const __m128i a = _mm_loadu_si128(source), b = _mm_loadu_si128(source + 1);
  const __m128i c = _mm_loadu_si128(source + 2), d = _mm_loadu_si128(source + 3);
  _mm_stream_si128(destination, a);
  _mm_stream_si128(destination + 1, b);
  _mm_stream_si128(destination + 2, c);
  _mm_stream_si128(destination + 3, d);
}

static void flush(Lanes* lanes) {
  const Lanes own = *lanes;  // which the stores cannot alias, so it stays in registers
  size_t shared = own.count == LANES ? MAX_LANE_BYTES : 0;
  for (int n = 0; n < own.count; n++)
    if (own.size[n] < shared) shared = own.size[n];
  shared -= shared % STRIDE_BYTES;
  for (size_t first = 0; first < shared; first += STRIDE_BYTES)
    for (int n = 0; n < LANES; n++)
      for (size_t at = first; at < first + STRIDE_BYTES; at += LINE)
        stream_line(own.to[n] + at, own.from[n] + at);
  for (int n = 0; n < own.count; n++)
    for (size_t at = shared; at < own.size[n]; at += LINE)
      stream_line(own.to[n] + at, own.from[n] + at);
  lanes->count = 0;
}

static void stream(Lanes* lanes, char* to, const char* from, size_t size) {
  const size_t head = -(uintptr_t)to % LINE, end = size - (size - head) % LINE;
  if (head) memcpy(to, from, head);
  if (end < size) memcpy(to + end, from + end, size - end);
  for (size_t at = head; at < end; at += MAX_LANE_BYTES) {
    lanes->to[lanes->count] = to + at;
    lanes->from[lanes->count] = from + at;
    lanes->size[lanes->count] = end - at < MAX_LANE_BYTES ? end - at : MAX_LANE_BYTES;
    if (++lanes->count == LANES) flush(lanes);
  }
}

// Streaming stores are not ordered with others, such as the one that says the copy has ended.
static void finish(Lanes* lanes) {
  flush(lanes);
  _mm_sfence();
}

#else

static void stream(Lanes* lanes, char* to, const char* from, size_t size) { memcpy(to, from, size); }
static void finish(Lanes* lanes) {}

#endif

static void copy_block(const Job* job, const Plane* plane, const Page* page, Lanes* lanes) {
  const size_t size = plane->piece_bytes;
  char* first = job->pool + page->offset + plane->page_offset;
  char* block = (char*)(intptr_t)plane->address + page->block * plane->block_stride;
  for (int64_t token = 0; token < plane->tokens; token++) {
    for (int64_t head = 0; head < plane->heads; head++) {
      char* stored = first + token * plane->page_token_stride + head * plane->page_head_stride;
      char* engine = block + token * plane->token_stride + head * plane->head_stride;
      char *to = job->to_pool ? stored : engine, *from = job->to_pool ? engine : stored;
      if (job->streams && size >= MIN_STREAMED_BYTES) {
        stream(lanes, to, from, size);
      } else {
        memcpy(to, from, size);
      }
    }
  }
}

static void* work(void* shared) {
  Job* job = shared;
  Lanes lanes = {0};
  int64_t first;
  while ((first = atomic_fetch_add(&job->next_block, job->blocks_per_turn)) < job->num_blocks) {
    for (int64_t n = first; n < first + job->blocks_per_turn && n < job->num_blocks; n++)
      copy_block(job, job->planes + n % job->num_planes, job->pages + n / job->num_planes, &lanes);
  }
  finish(&lanes);
  return NULL;
}

static void run(Job* job, int num_threads) {
  int64_t page_bytes = 1;
  for (const Plane* plane = job->planes; plane < job->planes + job->num_planes; plane++)
    page_bytes += plane->tokens * plane->heads * plane->piece_bytes;
  job->blocks_per_turn = TURN_BYTES * job->num_planes / page_bytes + 1;

  pthread_t helpers[MAX_THREADS];
  int num_helpers = 0;  // if one cannot start, the others take its turns
  while (num_helpers + 1 < num_threads && num_helpers < MAX_THREADS &&
         pthread_create(helpers + num_helpers, NULL, work, job) == 0)
    num_helpers++;
  work(job);
  while (num_helpers) pthread_join(helpers[--num_helpers], NULL);
}

static PyObject* copy_pages(PyObject* module, PyObject* arguments) {
  Py_buffer pool, planes, pages;
  Job job = {0};
  int num_threads;
  if (!PyArg_ParseTuple(arguments, "w*y*y*ppi", &pool, &planes, &pages, &job.to_pool, &job.streams,
                        &num_threads))
    return NULL;
  job.pool = pool.buf;
  job.planes = planes.buf;
  job.pages = pages.buf;
  job.num_planes = planes.len / sizeof(Plane);
  job.num_blocks = job.num_planes * (pages.len / sizeof(Page));
  Py_BEGIN_ALLOW_THREADS
  run(&job, num_threads);
  Py_END_ALLOW_THREADS
  PyBuffer_Release(&pool);
  PyBuffer_Release(&planes);
  PyBuffer_Release(&pages);
  return Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"copy_pages", copy_pages, METH_VARARGS,
     "copy_pages(pool, planes, pages, to_pool, streams, num_threads)"},
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_streaming", .m_methods = methods};

PyMODINIT_FUNC PyInit__streaming(void) { return PyModuleDef_Init(&definition); }
