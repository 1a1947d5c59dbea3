class ServerStore:
    pass
