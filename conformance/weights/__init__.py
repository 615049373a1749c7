"""Did the weights change, sync and resume?"""
