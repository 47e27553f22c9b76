def test_a_dtype_that_is_tried_on_purpose_is_no_finding(as_marked):
    as_marked("""
        model = nn.Linear(4, 4).cuda().half()
        try:
            model(ones())
        except RuntimeError:
            model(ones().half())
    """)


def test_dtypes_that_clash_on_the_cpu_too_are_left_to_the_traceback(as_marked):
    as_marked("nn.Linear(4, 4).cuda()(ones().double())", status=1)


def test_an_attribute_that_misses_a_cast_is_a_stray(as_marked):
    as_marked(
        """
        class Rotate(nn.Linear):
            def __init__(self):
                super().__init__(4, 4)
                self.basis = ones(4, 4)  # error: unregistered-tensor basis
            def forward(self, x):
                return x @ self.basis
        Rotate().cuda().half()(ones().half())
        """,
        status=1,
    )
