"""Times saves, loads and pulls on a running deployment.

ray job submit --working-dir . -- python ray_jobs/benchmark.py configs/laptop.yaml
"""

from kvcluster.cli import jobs

if __name__ == "__main__":
    jobs.submit(jobs.benchmark)
