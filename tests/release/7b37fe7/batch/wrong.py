def solve(x, y, n):
    y.copy_(x)
