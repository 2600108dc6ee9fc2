"""Starts a deployment, which outlives the job. With --roll, it also updates a running one.

ray job submit --working-dir . -- python ray_jobs/deploy.py configs/laptop.yaml
"""

import sys

from kvcluster.cli.main import main

if __name__ == "__main__":
    sys.argv.insert(1, "up")
    main()
