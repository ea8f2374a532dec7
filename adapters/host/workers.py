from typing import Any

Workers = Any
