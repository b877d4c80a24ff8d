"""The commands that this plugin adds to `kernelry`.

Every `kernelry` command imports these modules, so each imports the file formats only as it runs.
"""
