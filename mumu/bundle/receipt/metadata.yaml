command: python3 /app/program/receipt.py /app/input /app/output
