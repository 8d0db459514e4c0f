// Any host compiler will do.
