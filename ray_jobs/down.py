"""Stops a deployment, which loses what is not on its disks.

ray job submit --working-dir . -- python ray_jobs/down.py configs/laptop.yaml
"""

from kvcluster.cli import jobs

if __name__ == "__main__":
    jobs.submit(jobs.down)
