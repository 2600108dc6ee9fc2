// Self-contained, so that NVRTC compiles it with no headers.

typedef long long i64;
typedef unsigned long long u64;

struct alignas(16) Bytes16 {
  u64 low, high;
};

// One engine tensor. Its block is `tokens * heads` pieces, which have strides of their own in a
// page. All sizes are in bytes. A block that is contiguous on both sides is a single piece.
struct Plane {
  i64 address, block_stride, token_stride, head_stride;
  i64 tokens, heads, piece_bytes;
  i64 page_offset, page_token_stride, page_head_stride;
};

// blockIdx.x is the page and blockIdx.y the plane. `pages` holds, for each page, its offset
// in the pool and then its block number in the engine.
template <typename Word>
__device__ void copy_pages(char* pool, const Plane* planes, const i64* pages, int to_pool) {
  const Plane plane = planes[blockIdx.y];
  char* page = pool + pages[2 * (i64)blockIdx.x] + plane.page_offset;
  char* block = (char*)plane.address + pages[2 * (i64)blockIdx.x + 1] * plane.block_stride;
  const unsigned heads = plane.heads;
  const unsigned piece_words = plane.piece_bytes / sizeof(Word);
  const unsigned words = plane.tokens * heads * piece_words;

  for (unsigned i = threadIdx.x; i < words; i += blockDim.x) {
    Word* engine = (Word*)block + i;
    Word* stored = (Word*)page + i;
    if (words != piece_words) {
      const unsigned piece = i / piece_words, word = i % piece_words;
      const unsigned token = piece / heads, head = piece % heads;
      char* in_page = page + token * plane.page_token_stride + head * plane.page_head_stride;
      engine = (Word*)(block + token * plane.token_stride + head * plane.head_stride) + word;
      stored = (Word*)in_page + word;
    }
    if (to_pool) {
      *stored = *engine;
    } else {
      *engine = *stored;
    }
  }
}

#define COPY_KERNEL(name, Word)                                                        \
  extern "C" __global__ void name(char* pool, const Plane* planes, const i64* pages,   \
                                  int to_pool) {                                       \
    copy_pages<Word>(pool, planes, pages, to_pool);                                    \
  }

COPY_KERNEL(copy_pages_16, Bytes16)
COPY_KERNEL(copy_pages_4, unsigned)
COPY_KERNEL(copy_pages_1, unsigned char)

// A bijection in which each input bit affects every output bit: SplitMix64's finaliser.
__device__ u64 mix(u64 x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

// Adds to sums[page], which starts at zero, a term for each word that depends on the word, its
// position and the page's seed. `pages` holds each page's offset, size and seed. A page whose
// size is a multiple of 8 starts at one, so both ends of a link choose the same word size.
extern "C" __global__ void checksum_pages(const char* pool, const u64* pages, u64* sums) {
  const u64* fields = pages + 3 * (u64)blockIdx.x;
  const unsigned char* page = (const unsigned char*)pool + fields[0];
  const u64 size = fields[1], seed = fields[2];
  const bool wide = size % 8 == 0;
  const u64 words = wide ? size / 8 : size;

  u64 sum = 0;
  for (u64 i = blockIdx.y * blockDim.x + threadIdx.x; i < words; i += gridDim.y * blockDim.x) {
    const u64 word = wide ? ((const u64*)page)[i] : page[i];
    sum += mix(word ^ mix(seed + i));
  }
  if (sum) atomicAdd(sums + blockIdx.x, sum);
}
