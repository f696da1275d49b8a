"""`raysft train` as a Ray job. It takes the same arguments, and runs the raysft of the uploaded folder.

ray job submit --working-dir . -- python jobs/train.py s3://bucket/store --out s3://bucket/run --workers 4:16
"""

import sys

from raysft.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
