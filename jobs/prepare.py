"""`raysft prepare` as a Ray job. It takes the same arguments, and runs the raysft of the uploaded folder.

ray job submit --working-dir . -- python jobs/prepare.py s3://bucket/chats/ --model NAME --out s3://bucket/store
"""

import sys

from raysft.cli.main import main

if __name__ == "__main__":
    main(["prepare", *sys.argv[1:]])
