<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="4" failures="1" disabled="0" errors="0" time="2.824" timestamp="2026-12-26T11:18:01.249" name="AllTests">
  <testsuite name="sqrt" tests="4" failures="1" disabled="0" skipped="0" errors="0" time="2.814" timestamp="2026-12-26T11:18:01.249">
    <testcase name="sizes_dims_3/right" file="sizes.prototxt" line="1" status="run" result="completed" time="0.034" timestamp="2026-12-26T11:18:01.249" classname="sqrt">
      <properties><property name="backend" value="right"/><property name="y_margin" value="0.0171"/></properties>
    </testcase>
    <testcase name="sizes_dims_3/wrong" file="sizes.prototxt" line="1" status="run" result="completed" time="0.002" timestamp="2026-12-26T11:18:01.249" classname="sqrt">
      <properties><property name="backend" value="wrong"/><property name="y_margin" value="0.0171"/></properties>
    </testcase>
    <testcase name="sizes_dims_33/right" file="sizes.prototxt" line="1" status="run" result="completed" time="0.004" timestamp="2026-12-26T11:18:01.249" classname="sqrt">
      <properties><property name="backend" value="right"/><property name="y_margin" value="0.0226"/></properties>
    </testcase>
    <testcase name="sizes_dims_33/wrong" file="sizes.prototxt" line="1" status="run" result="completed" time="2.774" timestamp="2026-12-26T11:18:01.249" classname="sqrt">
      <failure message="sizes.prototxt:1&#x0A;y: 33 of 33 elements are wrong&#x0A;  first at [0]: got 1.46595669, expected 0.46595663, allowed 5.43e-06&#x0A;  worst at [11]: got 1.16475546, expected 0.164755431, allowed 4.2e-06&#x0A;  pattern: off by the constant 1&#x0A;the kernel printed:&#x0A;  a word from the kernel&#x0A;case: sizes.prototxt&#x0A;rerun: opcase run sizes.prototxt --backend=wrong --plugin=plugin.py --gtest_filter=sqrt.sizes_dims_33/wrong" type=""><![CDATA[sizes.prototxt:1
y: 33 of 33 elements are wrong
  first at [0]: got 1.46595669, expected 0.46595663, allowed 5.43e-06
  worst at [11]: got 1.16475546, expected 0.164755431, allowed 4.2e-06
  pattern: off by the constant 1
the kernel printed:
  a word from the kernel
case: sizes.prototxt
rerun: opcase run sizes.prototxt --backend=wrong --plugin=plugin.py --gtest_filter=sqrt.sizes_dims_33/wrong]]></failure>
      <properties><property name="backend" value="wrong"/><property name="cause" value="values"/><property name="y_margin" value="2.38e+05"/></properties>
    </testcase>
  </testsuite>
</testsuites>
