// Kernels whose waves and workgroups meet in global memory: rightly, and with one thing left out.
#include "prelude.hip"

constexpr int kWorkgroup = __MEMORY_SCOPE_WRKGRP, kDevice = __MEMORY_SCOPE_DEVICE;
DEVICE inline int groups() { return __builtin_amdgcn_grid_size_x() / __builtin_amdgcn_workgroup_size_x(); }
DEVICE inline int peek(int* flag) { return __scoped_atomic_load_n(flag, __ATOMIC_RELAXED, kDevice); }
DEVICE inline void post(int* flag, int x) { __scoped_atomic_store_n(flag, x, __ATOMIC_RELAXED, kDevice); }
template <class T>
DEVICE T add(T* to, T x) { return __scoped_atomic_fetch_add(to, x, __ATOMIC_RELAXED, kDevice); }

template <bool kReleases, bool kAcquires>
struct Fences {
  DEVICE static void release() { if (kReleases) __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent"); }
  DEVICE static void acquire() { if (kAcquires) __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"); }
};
#define PROTOCOL(name)                                                                        \
  template <class F> DEVICE void name##_with(int* data, int* flags);                          \
  KERNEL name(int* x, int* f) { name##_with<Fences<true, true>>(x, f); }                      \
  KERNEL name##_without_release(int* x, int* f) { name##_with<Fences<false, true>>(x, f); }   \
  KERNEL name##_without_acquire(int* x, int* f) { name##_with<Fences<true, false>>(x, f); }   \
  template <class F> DEVICE void name##_with(int* data, int* flags)

// Each of these leaves the sum of 1 to groups() in the first 128 elements of `data`.

// Every thread fences, and then one takes the ticket. The last resets it with a plain store.
PROTOCOL(last_arriver) {
  SHARED int ticket;
  data[128 + item()] = group() + 1;
  F::release();
  __builtin_amdgcn_s_barrier();
  if (thread() == 0) ticket = add(flags, 1);
  sync();
  if (ticket != groups() - 1) return;
  F::acquire();
  int sum = 0;
  for (int g = 1; g <= groups(); ++g) sum += data[128 * g + 127 - thread()];
  data[thread()] = sum;
  if (thread() == 0) flags[0] = 0;
}

// One thread fences for the whole workgroup.
PROTOCOL(spin_lock) {
  if (thread() == 0) {
    for (int free = 0; !__scoped_atomic_compare_exchange_n(flags, &free, 1, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED, kDevice);) free = 0;
    F::acquire();
  }
  sync();
  data[thread()] += group() + 1;
  __builtin_amdgcn_s_barrier();
  F::release();
  __builtin_amdgcn_s_barrier();
  if (thread() == 0) post(flags, 0);
}

// Only the last reads the others' data, which reaches it through the flags of all those between.
PROTOCOL(chain) {
  int* own = flags + 2 * group() + thread() / 64;
  if (group() > 0) while (peek(own - 2) == 0) {}
  F::acquire();
  data[128 + item()] = group() + 1;
  if (group() == groups() - 1) {
    int sum = 0;
    for (int g = 1; g <= groups(); ++g) sum += data[128 * g + thread()];
    data[thread()] = sum;
  }
  F::release();
  __builtin_amdgcn_s_barrier();
  post(own, 1);
}

// Workgroups wait for each other twice, and overwrite what the others have read.
PROTOCOL(grid_barrier) {
  const auto meet = [&](int count) {
    F::release();
    __builtin_amdgcn_s_barrier();
    if (thread() == 0) for (add(flags, 1); peek(flags) < count;) {}
    sync();
    F::acquire();
  };
  data[item()] = group() + 1;
  meet(groups());
  int sum = 0;
  for (int g = 0; g < groups(); ++g) sum += data[128 * g + 127 - thread()];
  meet(2 * groups());
  data[item()] = sum;
}

// Two workgroups take turns through one flag.
KERNEL ping_pong(int* data, int* flag) {
  for (int turn = group(); turn < 8; turn += 2) {
    while (__scoped_atomic_load_n(flag, __ATOMIC_ACQUIRE, kDevice) != turn) {}
    data[thread()] += turn;
    sync();
    if (thread() == 0) __scoped_atomic_store_n(flag, turn + 1, __ATOMIC_RELEASE, kDevice);
  }
}

// Volatile loads pass the caches, so they need no acquire.
KERNEL volatile_reader(int* data, int* flag) {
  if (group() == 0) {
    data[1] = 7;
    __scoped_atomic_store_n(flag, 1, __ATOMIC_RELEASE, kDevice);
  } else {
    while (*(volatile int*)flag == 0) {}
    data[0] = ((volatile int*)data)[1];
  }
}

KERNEL plain_flag(int* data, int* flag) {
  if (group() == 0) {
    data[1] = 7;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
    *flag = 1;
  } else {
    while (__scoped_atomic_load_n(flag, __ATOMIC_ACQUIRE, kDevice) == 0) {}
    data[0] = data[1];
  }
}

template <class Atomic>
DEVICE void last_wave(int* data, int* counter, Atomic take_ticket) {
  data[1 + thread()] = thread();
  int ticket = 0;
  if (lane() == 0) ticket = take_ticket(counter);
  if (__builtin_amdgcn_readfirstlane(ticket) != 128 / kWave - 1) return;
  int sum = 0;
  for (int i = 0; i < 128; ++i) sum += data[1 + (i + lane()) % 128];
  data[0] = sum;
}
DEVICE inline int take_ticket(int* counter) { return __scoped_atomic_fetch_add(counter, 1, __ATOMIC_ACQ_REL, kWorkgroup); }
KERNEL last_wave_by_global_counter(int* data, int* counter) { last_wave(data, counter, take_ticket); }
KERNEL last_wave_by_lds_counter(int* data, int*) {
  SHARED int counter;
  counter = 0;
  sync();
  last_wave(data, &counter, take_ticket);
}
KERNEL last_wave_by_own_counters(int* data, int* counters) {
  last_wave(data, counters + thread(), [](int* own) { return take_ticket(own) + thread() / kWave; });
}

// LLVM makes each of these a loop of compare-and-swap, or an atomic on the whole dword.
KERNEL narrow_atomics(short* halves, float* product) {
  add<short>(halves, 1);
  halves[1] = 5;
  __scoped_atomic_fetch_or(halves + 2, short(1 << group()), __ATOMIC_RELAXED, kDevice);
  halves[3] = 6;
  int old = *(int*)product;
  while (thread() == 0 && !__scoped_atomic_compare_exchange_n((int*)product, &old, __builtin_bit_cast(int, 2 * __builtin_bit_cast(float, old)), false, __ATOMIC_RELAXED, __ATOMIC_RELAXED, kDevice)) {}
}

// As a library's atomicCAS does, this takes the guess from its caller.
DEVICE __attribute__((noinline)) int swap_if(int* cell, int expected, int value) {
  __scoped_atomic_compare_exchange_n(cell, &expected, value, false, __ATOMIC_RELAXED, __ATOMIC_RELAXED, kDevice);
  return expected;
}
KERNEL maximum_by_swapping(int* most) {
  for (int seen = *most, guess = -1; seen < item() && seen != guess;) seen = swap_if(most, guess = seen, item());
}

// The three inputs are read by one scalar load of four dwords.
struct alignas(16) Record { int a, b, c, sum; };
KERNEL sum_of_three(const Record* __restrict records, int* __restrict sums) {
  const Record& next = records[(group() + 1) % groups()];
  sums[4 * group()] = next.a + next.b + next.c;
}

KERNEL cleared_while_added_to(int* total) {
  if (item() == 0) *total = 0;
  add(total, thread());
}

KERNEL exchange(int* data, int* out) {
  data[thread()] = thread();
  sync();
  out[thread()] = data[127 - thread()];
}

KERNEL accumulate(int* total) {
  const int before = *total;
  *total = before + group() + 1;
}
