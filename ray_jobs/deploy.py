"""Starts a deployment, which outlives the job.

ray job submit --working-dir . -- python ray_jobs/deploy.py configs/laptop.yaml
"""

import sys

from kvcluster.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "up")
    main()
