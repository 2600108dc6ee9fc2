"""Caches a list of prompts.

ray job submit --working-dir . -- python ray_jobs/warm.py configs/laptop.yaml configs/prompts.jsonl
"""

from kvcluster.cli import jobs

if __name__ == "__main__":
    jobs.submit(jobs.warm)
