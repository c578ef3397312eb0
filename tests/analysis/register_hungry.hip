// Kernels that each keep a different number of values, or of words of LDS, alive.
template <int kValues, int kWords = 1, int kThreads = 256>
__attribute__((global, amdgpu_flat_work_group_size(kThreads, kThreads))) void hold(float* data) {
  __attribute__((shared)) float words[kWords];
  const unsigned thread = __builtin_amdgcn_workitem_id_x();
  float values[kValues];
#pragma unroll
  for (float& value : values) asm volatile("v_mov_b32 %0, 0" : "=v"(value));
#pragma unroll
  for (float value : values) asm volatile("" : : "v"(value));
  static_cast<volatile float*>(words)[thread % kWords] = data[thread];
}

template __attribute__((global)) void hold<4>(float*);
template __attribute__((global)) void hold<100>(float*);
template __attribute__((global)) void hold<170>(float*);
template __attribute__((global)) void hold<4, 12000>(float*);
template __attribute__((global)) void hold<300, 1, 1024>(float*);
