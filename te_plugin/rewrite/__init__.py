"""The pass: it recognises layers in a traced program, and replaces them."""
