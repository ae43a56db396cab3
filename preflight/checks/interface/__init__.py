"""Which interface will the backend pick, and can every host reach the others on it, with large packets too?"""
