"""`opkiln bench`: verify and time workloads, and report the times."""
