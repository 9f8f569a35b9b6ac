#!/usr/bin/env python
"""`python manage.py X` is the same command as `rollyard X`."""

from webapp.cli import main

if __name__ == "__main__":
    main()
