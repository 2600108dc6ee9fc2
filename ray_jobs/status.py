"""Shows a deployment's shards and workers.

ray job submit --working-dir . -- python ray_jobs/status.py configs/laptop.yaml
"""

from kvcluster.cli import jobs

if __name__ == "__main__":
    jobs.submit(jobs.status)
