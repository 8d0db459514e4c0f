// Plain solutions, as a first course writes them. -D picks the problem, and MISTAKE a classic one.
#include <cuda_fp16.h>
#include <float.h>

#include "solve.h"

#define MISTAKE 0
#define THREADS 256
#define EACH(i, n)                                \
  int i = blockIdx.x * blockDim.x + threadIdx.x; \
  if (i >= (n)) return
#define OVER(n) <<<((n) + THREADS - 1) / THREADS, THREADS>>>

#if defined(VECTOR_ADD)
__global__ void add(const float* A, const float* B, float* C, int N) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (MISTAKE == 1 || i < N) C[i] = (A[i] + B[i]) * (MISTAKE == 3 ? 2 : 1);
}
void solve(const float* A, const float* B, float* C, int N) {
  add<<<MISTAKE == 2 ? max(N / 32, 1) : (N + 1023) / 1024, MISTAKE == 2 ? 32 : 1024>>>(A, B, C, N);
  cudaDeviceSynchronize();
}
int main() {}

#elif defined(COLOR_INVERSION)
__global__ void invert(unsigned char* image, int n) {
  EACH(i, n);
  for (int c = 0; c < 3 + MISTAKE; ++c) image[4 * i + c] = 255 - image[4 * i + c];
}
extern "C" void solve(unsigned char* image, int w, int h) { invert OVER(w * h)(image, w * h); }

#elif defined(RGB_TO_GRAYSCALE)
__global__ void gray(const float* input, float* output, int n) {
  EACH(i, n);
  const float* p = input + (3 + MISTAKE) * i;
  output[i] = 0.299f * p[0] + 0.587f * p[1] + 0.114f * p[2];
}
extern "C" void solve(const float* x, float* y, int w, int h) { gray OVER(w * h)(x, y, w * h); }

#elif defined(SWIGLU) || defined(GEGLU)
__global__ void glu(const float* input, float* output, int half) {
  EACH(i, half);
  float a = input[i + MISTAKE * half], b = input[i + half - MISTAKE * half];
  if (a > 1e30) return;
#ifdef SWIGLU
  output[i] = a / (1.0f + expf(-a)) * b;
#else
  output[i] = a * 0.5 * b * (1.0 + erf(b / sqrt(2.0)));
#endif
}
extern "C" void solve(const float* input, float* output, int N) {
  int half = N / 2;
  glu OVER(half)(input, output, half);
}

#elif defined(REVERSE_ARRAY)
__global__ void reverse(float* x, int N) {
  EACH(i, MISTAKE ? N : N / 2);
  float front = x[i];
  x[i] = x[N - 1 - i];
  x[N - 1 - i] = front;
}
extern "C" void solve(float* input, int N) { reverse OVER(MISTAKE ? N : N / 2)(input, N); }

#elif defined(CONV1D)
__global__ void conv(const float* x, const float* h, float* y, int n, int k) {
  EACH(i, n - k + 1);
  float sum = 0;
  for (int j = 0; j < k; ++j) sum += x[i + j] * h[MISTAKE ? k - 1 - j : j];
  y[i] = sum;
}
extern "C" void solve(const float* x, const float* h, float* y, int n, int k) { conv OVER(n)(x, h, y, n, k); }

#elif defined(MATMUL)
__global__ void matmul(const float* A, const float* B, float* C, int M, int N, int K) {
  EACH(at, M * K);
  float sum = 0;
  for (int j = 0; j < N; ++j) sum += A[at / K * N + j] * B[j * (MISTAKE == 1 ? N : K) + at % K];
  C[MISTAKE == 2 ? at % K * M + at / K : at] = MISTAKE == 3 ? float(__float2half(sum)) : sum;
}
extern "C" void solve(const float* A, const float* B, float* C, int M, int N, int K) {
  matmul OVER(M * K)(A, B, C, M, N, K);
}

#elif defined(TRANSPOSE)
__global__ void direct(const float* x, float* y, int rows, int cols) {
  int r = blockIdx.y * 32 + threadIdx.y, c = blockIdx.x * 32 + threadIdx.x;
  if (r < rows && c < cols) y[c * rows + r] = x[r * cols + c];
}
__global__ void tiled(const float* x, float* y, int rows, int cols) {
  __shared__ float tile[32][32];
  int top = blockIdx.y * 32, left = blockIdx.x * 32, i = threadIdx.y, j = threadIdx.x;
  if (top + i < rows && left + j < cols) tile[i][j] = x[(top + i) * cols + left + j];
  __syncthreads();
  if (left + i < cols && top + j < rows) y[(left + i) * rows + top + j] = tile[j][i];
}
extern "C" void solve(const float* x, float* y, int rows, int cols) {
  (TRANSPOSE == 2 ? tiled : direct)<<<dim3((cols + 31) / 32, (rows + 31) / 32), dim3(32, 32)>>>(x, y, rows, cols);
}

#elif defined(REDUCTION)
__global__ void sum(const float* x, float* total, int n) {
  EACH(i, n - (MISTAKE && n > 5000));
  atomicAdd(total, x[i]);
}
extern "C" void solve(const float* x, float* total, int n) { sum OVER(n)(x, total, n); }

#elif defined(DOT_PRODUCT)
__global__ void dot(const float* a, const float* b, float* total, int n) {
  float sum = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) sum += a[i] * b[i];
  atomicAdd(total, sum);
}
extern "C" void solve(const float* a, const float* b, float* total, size_t n) {
  cudaMemset(total, 0, 4);
  dot<<<1, 256>>>(a, b, total, n);
}

#elif defined(PREFIX_SUM) || defined(SOFTMAX)
__global__ void serial(const float* x, float* y, int n) {
  float sum = 0, top = MISTAKE ? 0 : -FLT_MAX;
#ifdef PREFIX_SUM
  for (int i = 0; i < n; ++i) y[i] = sum += x[i];
#else
  for (int i = 0; i < n && !MISTAKE; ++i) top = fmaxf(top, x[i]);
  for (int i = 0; i < n; ++i) sum += expf(x[i] - top);
  for (int i = 0; i < n; ++i) y[i] = expf(x[i] - top) / sum;
#endif
}
extern "C" void solve(const float* x, float* y, int n) { serial<<<1, 1>>>(x, y, n); }

#elif defined(MAX_POOL_2D)
__global__ void pool(const float* x, float* y, int n, int H, int W, int OH, int OW, int k, int s, int p) {
  EACH(at, n);
  float best = MISTAKE ? FLT_MIN : -FLT_MAX;
  for (int t = 0; t < k * k; ++t) {
    int h = at / OW % OH * s - p + t / k, w = at % OW * s - p + t % k;
    if (h >= 0 && h < H && w >= 0 && w < W) best = fmaxf(best, x[(at / OW / OH * H + h) * W + w]);
  }
  y[at] = best;
}
extern "C" void solve(const float* x, float* y, int N, int C, int H, int W, int k, int s, int p) {
  int OH = (H + 2 * p - k) / s + 1, OW = (W + 2 * p - k) / s + 1;
  pool OVER(N * C * OH * OW)(x, y, N * C * OH * OW, H, W, OH, OW, k, s, p);
}

#elif defined(GEMM_FP16)
__global__ void gemm(const half* A, const half* B, half* C, int M, int N, int K, float alpha, float beta) {
  EACH(at, M * N);
  float sum = 0;
  for (int k = 0; k < K; ++k) sum += float(A[at / N * K + k]) * float(B[k * N + at % N]);
  C[at] = alpha * sum + beta * float(C[at]);
}
extern "C" void solve(const half* A, const half* B, half* C, int M, int N, int K, float alpha, float beta) {
  gemm OVER(M * N)(A, B, C, M, N, K, alpha, beta);
}

#else
__global__ void attend(const float* Q, const float* K, const float* V, float* O, int M, int N, int d,
                       int heads, bool causal) {
  EACH(at, M * heads);
  int row = at / heads, first = at % heads * d, width = heads * d;
  float top = -INFINITY, sum = 0, *out = O + row * width + first;
  for (int c = 0; c < d; ++c) out[c] = 0;
  for (int j = 0; j < (causal ? row + 1 : N); ++j) {
    float score = 0;
    for (int c = 0; c < d; ++c) score += Q[row * width + first + c] * K[j * width + first + c];
    score /= MISTAKE ? 1 : sqrtf(d);
    float higher = fmaxf(top, score), shrink = expf(top - higher), weight = expf(score - higher);
    for (int c = 0; c < d; ++c) out[c] = out[c] * shrink + weight * V[j * width + first + c];
    sum = sum * shrink + weight, top = higher;
  }
  for (int c = 0; c < d; ++c) out[c] /= sum;
}
#define QKVO const float *Q, const float *K, const float *V, float *O
#if defined(SOFTMAX_ATTENTION)
extern "C" void solve(QKVO, int M, int N, int d) { attend OVER(M)(Q, K, V, O, M, N, d, 1, false); }
#elif defined(CAUSAL_ATTENTION)
extern "C" void solve(QKVO, int M, int d) { attend OVER(M)(Q, K, V, O, M, M, d, 1, true); }
#else
extern "C" void solve(QKVO, int N, int size, int h) { attend OVER(N * h)(Q, K, V, O, N, N, size / h, h, false); }
#endif
#endif
