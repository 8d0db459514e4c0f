// A transpose through shared memory, so that both the loads and the stores run along rows.
// docs/tutorial.md sets the two macros with -D, to show what each of them is for.
#define BARRIER 1
#define PAD 1

constexpr int kTile = 32, kHeight = 8;

__global__ void transpose(const float* input, float* output, int rows, int cols) {
  __shared__ float tile[kTile][kTile + PAD];
  int first_row = blockIdx.y * kTile, first_col = blockIdx.x * kTile, lane = threadIdx.x;

  // Each warp copies rows of the input into rows of the tile.
  for (int i = threadIdx.y; i < kTile; i += kHeight)
    if (first_row + i < rows && first_col + lane < cols)
      tile[i][lane] = input[(first_row + i) * cols + first_col + lane];

  if (BARRIER) __syncthreads();

  // Each warp copies columns of the tile into rows of the output.
  for (int i = threadIdx.y; i < kTile; i += kHeight)
    if (first_col + i < cols && first_row + lane < rows)
      output[(first_col + i) * rows + first_row + lane] = tile[lane][i];
}

extern "C" void solve(const float* input, float* output, int rows, int cols) {
  dim3 blocks((cols + kTile - 1) / kTile, (rows + kTile - 1) / kTile);
  transpose<<<blocks, dim3(kTile, kHeight)>>>(input, output, rows, cols);
}
