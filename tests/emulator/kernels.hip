// Kernels for clang to compile and the emulator to run.
#include "prelude.hip"

KERNEL saxpy(const float* x, float* y, float a, int n) {
  if (item() < n) y[item()] = __builtin_fmaf(a, x[item()], y[item()]);
}

KERNEL coordinates(Vector<int, 8>* out) {
  const int x = thread(), y = __builtin_amdgcn_workitem_id_y(), z = __builtin_amdgcn_workitem_id_z();
  const int gy = __builtin_amdgcn_workgroup_id_y(), gz = __builtin_amdgcn_workgroup_id_z();
  const int index = ((((gz * 3 + gy) * 2 + group()) * 3 + z) * 7 + y) * 5 + x;
  out[index] = {gz, gy, group(), z, y, x, int(__builtin_amdgcn_grid_size_y()), __builtin_amdgcn_workgroup_size_z()};
}

KERNEL tiled_matmul(const float* a, const float* b, float* c, int n) {
  SHARED float left[16][16], right[16][17];
  const int i = thread() / 16, j = thread() % 16;
  const int row = __builtin_amdgcn_workgroup_id_y() * 16 + i, column = group() * 16 + j;
  float sum = 0;
  for (int first = 0; first < n; first += 16) {
    left[i][j] = a[row * n + first + j];
    right[i][j] = b[(first + i) * n + column];
    sync();
    for (int k = 0; k < 16; ++k) sum += left[i][k] * right[k][j];
    sync();
  }
  c[row * n + column] = sum;
}

// One wave: c[16][16] = a[16][depth] * b[16][depth] transposed.
KERNEL atom_matmul(const half* a, const half* b, float* c, int depth) {
  const int i = lane() % 16, part = lane() / 16;
#if defined(__GFX9__)
  using Operand = Vector<half, 4>;
  Vector<float, 4> sum = {};
  for (int k = i * depth + 4 * part; k < (i + 1) * depth; k += 16)
    sum = __builtin_amdgcn_mfma_f32_16x16x16f16(*(Operand*)(a + k), *(Operand*)(b + k), sum, 0, 0, 0);
  for (int r = 0; r < 4; ++r) c[(4 * part + r) * 16 + i] = sum[r];
#elif defined(__GFX11__)
  using Operand = Vector<half, 16>;
  Vector<float, 8> sum = {};
  for (int k = i * depth; k < (i + 1) * depth; k += 16)
    sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(*(Operand*)(a + k), *(Operand*)(b + k), sum);
  for (int r = 0; r < 8; ++r) c[(2 * r + part) * 16 + i] = sum[r];
#else
  using Operand = Vector<half, 8>;
  Vector<float, 8> sum = {};
  for (int k = i * depth + 8 * part; k < (i + 1) * depth; k += 16)
    sum = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(*(Operand*)(a + k), *(Operand*)(b + k), sum);
  for (int r = 0; r < 8; ++r) c[(8 * part + r) * 16 + i] = sum[r];
#endif
}

DEVICE inline float wave_sum(float x) {
  for (int distance = kWave / 2; distance > 0; distance /= 2)
    x += __builtin_bit_cast(float, __builtin_amdgcn_ds_bpermute(4 * (lane() ^ distance), __builtin_bit_cast(int, x)));
  return x;
}

// A wave for each query, and a lane for each of the head's kWave dimensions.
KERNEL attention(const float* q, const float* k, const float* v, float* out, int keys) {
  float top = -__builtin_inff(), weight = 0, sum = 0;
  for (int j = 0; j < keys; ++j) {
    const float score = wave_sum(q[item()] * k[j * kWave + lane()]);
    const float next = __builtin_fmaxf(top, score);
    const float fade = __builtin_expf(top - next), p = __builtin_expf(score - next);
    weight = weight * fade + p;
    sum = sum * fade + p * v[j * kWave + lane()];
    top = next;
  }
  out[item()] = sum / weight;
}

KERNEL softmax(const float* x, float* out) {
  SHARED float partial[256];
  const auto reduce = [&](float value, auto combine) {
    partial[thread()] = value;
    for (int width = 128; width > 0; width /= 2) {
      sync();
      if (thread() < width) partial[thread()] = combine(partial[thread()], partial[thread() + width]);
    }
    sync();
    const float result = partial[0];
    sync();
    return result;
  };
  const float e = __builtin_expf(x[item()] - reduce(x[item()], [](float a, float b) { return a > b ? a : b; }));
  out[item()] = e / reduce(e, [](float a, float b) { return a + b; });
}

KERNEL block_scan(const int* x, int* out) {
  extern SHARED int sums[];
  int value = x[thread()];
  for (int distance = 1; distance < 256; distance *= 2) {
    sums[thread()] = value;
    sync();
    if (thread() >= distance) value += sums[thread() - distance];
    sync();
  }
  out[thread()] = value;
}

KERNEL wave_scan(const int* x, int* out) {
  int value = x[thread()];
  value += __builtin_amdgcn_update_dpp(0, value, 0x111, 15, 15, false);
  value += __builtin_amdgcn_update_dpp(0, value, 0x112, 15, 15, false);
  value += __builtin_amdgcn_update_dpp(0, value, 0x114, 15, 15, false);
  value += __builtin_amdgcn_update_dpp(0, value, 0x118, 15, 15, false);
#if defined(__GFX9__)
  value += __builtin_amdgcn_update_dpp(0, value, 0x142, 10, 15, false);
  value += __builtin_amdgcn_update_dpp(0, value, 0x143, 12, 15, false);
#else
  const int other_row = __builtin_amdgcn_permlanex16(0, value, ~0u, ~0u, false, false);
  if (lane() >= 16) value += other_row;
#endif
  out[thread()] = value;
}

KERNEL bitonic_sort(u64* x) {
  SHARED u64 keys[256];
  keys[thread()] = x[thread()];
  for (int size = 2; size <= 256; size *= 2) {
    for (int distance = size / 2; distance > 0; distance /= 2) {
      sync();
      const int i = thread(), j = i ^ distance;
      if (j < i) continue;
      const u64 a = keys[i], b = keys[j];
      if ((a > b) == ((i & size) == 0)) keys[i] = b, keys[j] = a;
    }
  }
  sync();
  x[thread()] = keys[thread()];
}

// The array is too long for registers, so it lives in scratch.
KERNEL insertion_sort(short* x, int n) {
  short own[200];
  short* row = x + thread() * n;
  for (int i = 0; i < n; ++i) {
    int j = i;
    for (; j > 0 && own[j - 1] > row[i]; --j) own[j] = own[j - 1];
    own[j] = row[i];
  }
  for (int i = 0; i < n; ++i) row[i] = own[i];
}

KERNEL histogram(const u8* x, u32* counts, int n) {
  SHARED u32 bins[256];
  bins[thread()] = 0;
  sync();
  for (int i = item(); i < n; i += __builtin_amdgcn_grid_size_x())
    __atomic_fetch_add(&bins[x[i]], 1, __ATOMIC_RELAXED);
  sync();
  __atomic_fetch_add(&counts[thread()], bins[thread()], __ATOMIC_RELAXED);
}

KERNEL atomics(const int* x, int* words, long long* longs, float* singles, double* doubles) {
  const int value = x[item()];
  __atomic_fetch_min(words, value, __ATOMIC_RELAXED);
  __atomic_fetch_max((u32*)words + 1, u32(value), __ATOMIC_RELAXED);
  __atomic_fetch_xor(words + 2, value, __ATOMIC_SEQ_CST);
  __atomic_fetch_sub(words + 3, value, __ATOMIC_RELAXED);
  __atomic_fetch_add((short*)(words + 4), short(value), __ATOMIC_RELAXED);
  __atomic_fetch_add(longs, value * (1LL << 30), __ATOMIC_RELAXED);
  __atomic_fetch_max(longs + 1, value * (1LL << 30), __ATOMIC_RELAXED);
  __atomic_fetch_add(singles, float(value), __ATOMIC_RELAXED);
  __atomic_fetch_max(singles + 1, float(value), __ATOMIC_RELAXED);
  __atomic_fetch_add(doubles, double(value), __ATOMIC_RELAXED);
}

KERNEL keep_positive(const int* x, int* out, int* count) {
  const bool keeps = x[item()] > 0;
  const u64 kept = __builtin_amdgcn_ballot_w64(keeps);
  int first = 0;
  if (lane() == 0) first = __atomic_fetch_add(count, __builtin_popcountll(kept), __ATOMIC_RELAXED);
  first = __builtin_amdgcn_readfirstlane(first);
  if (keeps) out[first + __builtin_popcountll(kept & ((1ULL << lane()) - 1))] = x[item()];
}

// Each workgroup waits for the total of the one before it.
KERNEL chained_sum(const int* x, int* totals) {
  int before = 0;
  while (group() > 0 && (before = __atomic_load_n(totals + group() - 1, __ATOMIC_ACQUIRE)) == 0) {
  }
  __atomic_store_n(totals + group(), before + x[group()], __ATOMIC_RELEASE);
}

template <class T>
DEVICE void divide(const T* x, const T* y, T* out) { out[item()] = x[item()] / y[item()]; }
KERNEL divide_float16(const half* x, const half* y, half* out) { divide(x, y, out); }
KERNEL divide_float32(const float* x, const float* y, float* out) { divide(x, y, out); }
KERNEL divide_float64(const double* x, const double* y, double* out) { divide(x, y, out); }
KERNEL divide_uint32(const u32* x, const u32* y, u32* out) { divide(x, y, out); }
KERNEL divide_uint64(const u64* x, const u64* y, u64* out) { divide(x, y, out); }

KERNEL transcendentals(const float* x, Vector<float, 8>* out) {
  const float a = x[item()];
  out[item()] = {__builtin_expf(a), __builtin_exp2f(-a), __builtin_logf(a), __builtin_log10f(a),
                 __builtin_sqrtf(a), __builtin_amdgcn_rsqf(a), __builtin_amdgcn_sinf(a), float(__builtin_sqrt(a * 3.0))};
}

KERNEL collatz(const u64* x, int* steps) {
  int count = 0;
  for (u64 n = x[item()]; n != 1; ++count) n = n % 2 ? 3 * n + 1 : n / 2;
  steps[item()] = count;
}

DEVICE __attribute__((noinline)) int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
KERNEL recursion(int* x) { x[item()] = fibonacci(x[item()]); }

DEVICE __attribute__((noinline)) void triple(int* anywhere) { *anywhere *= 3; }
KERNEL generic_pointers(int* x) {
  SHARED int shared[256];
  int own = x[thread()] + 1;
  shared[thread()] = x[thread()] + 2;
  triple(thread() % 3 == 0 ? &own : thread() % 3 == 1 ? &shared[thread()] : &x[thread()]);
  x[thread()] += own + shared[thread()];
}

__attribute__((constant)) extern const short kPrimes[] = {2, 3, 5, 7, 11, 13, 17, 19};
struct Options {
  u8 first;
  short gain;
  double offset;
};
KERNEL look_up(double* out, Options options) {
  out[item()] = kPrimes[(item() + options.first) % 8] * options.gain + options.offset;
}

KERNEL index_registers(const Vector<int, 16>* x, int* out, int read, int written) {
  Vector<int, 16> row = x[thread()];
  row[written] = -1;
  out[thread()] = row[read] * 1000 + row[row[0] & 15];
}

KERNEL packed_halves(const Vector<half, 2>* x, Vector<half, 2>* out) {
  const auto a = x[2 * item()], b = x[2 * item() + 1];
  out[item()] = __builtin_elementwise_max(__builtin_elementwise_fma(a, b.yx, -b), a.xx);
}

KERNEL to_bf16(const float* x, __bf16* out) { out[item()] = __bf16(x[item()]); }

KERNEL read_buffer(int* x, int* out, int bytes) {
  out[thread()] = __builtin_amdgcn_raw_buffer_load_b32(buffer(x, bytes), 4 * thread(), 0, 0);
}

KERNEL mirror_rounds(int* out) {
  SHARED int cells[256];
  int sum = 0;
  for (int round = 0; round < 100; ++round) {
    cells[thread()] = thread() + round;
    sync();
    sum += cells[255 - thread()];
    sync();
  }
  out[thread()] = sum;
}

#if defined(__GFX9__)
KERNEL reverse_through_lds(int* x, int* out, int bytes) {
  SHARED int cells[256];
  auto* own = (__attribute__((address_space(3))) int*)cells + __builtin_amdgcn_readfirstlane(thread() & ~63);
  __builtin_amdgcn_raw_ptr_buffer_load_lds(buffer(x, bytes), own, 4, 4 * thread(), 0, 0, 0);
  sync();
  out[thread()] = cells[255 - thread()];
}
#endif
