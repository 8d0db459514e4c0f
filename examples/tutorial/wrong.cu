// A first try at a transpose: each thread moves one element. It has a bug, which docs/tutorial.md
// finds with `opkiln judge`.
constexpr int kWidth = 32, kHeight = 8;

__global__ void transpose(const float* input, float* output, int rows, int cols) {
  int row = blockIdx.y * kHeight + threadIdx.y;
  int col = blockIdx.x * kWidth + threadIdx.x;
  if (row < rows && col < cols) output[col * cols + row] = input[row * cols + col];
}

extern "C" void solve(const float* input, float* output, int rows, int cols) {
  dim3 blocks((cols + kWidth - 1) / kWidth, (rows + kHeight - 1) / kHeight);
  transpose<<<blocks, dim3(kWidth, kHeight)>>>(input, output, rows, cols);
}
