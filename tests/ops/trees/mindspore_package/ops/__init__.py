from .auto_generate import *
