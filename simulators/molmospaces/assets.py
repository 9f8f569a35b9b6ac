"""Has MolmoSpaces fetch its robots and indexes. It fetches each house and object when a scene first needs it."""

if __name__ == "__main__":
    from molmo_spaces.molmo_spaces_constants import get_resource_manager

    get_resource_manager()
