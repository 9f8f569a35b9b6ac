#!/usr/bin/env python
"""`python manage.py X` is the same command as `rollyard X`, also in a checkout that is not installed."""

import os
import sys

if __name__ == "__main__":
    sys.path.insert(1, client := os.path.abspath(f"{__file__}/../client"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [client, os.environ.get("PYTHONPATH")]))  # for its servers
    from webapp.cli import main

    main()
