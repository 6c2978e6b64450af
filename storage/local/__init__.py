"""The store that keeps pages as files in a folder. Start at folder_store.py.

quota.py evicts files to stay within the size limit, and ledger.py shares the folder's size between
processes.
"""
