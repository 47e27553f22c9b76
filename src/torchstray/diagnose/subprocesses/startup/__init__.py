"""The folder that is put on the path of child Pythons. It must hold nothing else that they could import."""
