<?xml version="1.0" encoding="UTF-8"?>
<testsuites tests="3" failures="1" disabled="0" errors="0" time="0.038" timestamp="2027-01-02T10:51:22.210" name="AllTests">
  <testsuite name="sqrt" tests="3" failures="1" disabled="0" skipped="0" errors="0" time="0.038" timestamp="2027-01-02T10:51:22.210">
    <testcase name="sizes_dims_3/wrong" file="sizes.prototxt" line="1" status="run" result="completed" time="0.013" timestamp="2027-01-02T10:51:22.210" classname="sqrt">
      <properties><property name="backend" value="wrong"/><property name="unguarded" value="y"/><property name="y_margin" value="0.0171"/></properties>
    </testcase>
    <testcase name="sizes_dims_33/wrong" file="sizes.prototxt" line="1" status="run" result="completed" time="0.023" timestamp="2027-01-02T10:51:22.210" classname="sqrt">
      <failure message="sizes.prototxt:1&#x0A;y: 33 of 33 elements are wrong&#x0A;  first at [0]: got 1.46595669, expected 0.46595663, allowed 5.4e-06&#x0A;  worst at [9]: got 1.17916679, expected 0.179166786, allowed 4.19e-06&#x0A;  pattern: off by the constant 1&#x0A;case: sizes.prototxt&#x0A;rerun: opcase run sizes.prototxt --backend=wrong --plugin=plugin.py --max-rerun-elements=65536 --gtest_filter=sqrt.sizes_dims_33/wrong" type=""><![CDATA[sizes.prototxt:1
y: 33 of 33 elements are wrong
  first at [0]: got 1.46595669, expected 0.46595663, allowed 5.4e-06
  worst at [9]: got 1.17916679, expected 0.179166786, allowed 4.19e-06
  pattern: off by the constant 1
case: sizes.prototxt
rerun: opcase run sizes.prototxt --backend=wrong --plugin=plugin.py --max-rerun-elements=65536 --gtest_filter=sqrt.sizes_dims_33/wrong]]></failure>
      <properties><property name="backend" value="wrong"/><property name="cause" value="values"/><property name="unguarded" value="y"/><property name="y_margin" value="2.39e+05"/></properties>
    </testcase>
    <testcase name="sizes_dims_40000/wrong" file="sizes.prototxt" line="1" status="run" result="completed" time="0.002" timestamp="2027-01-02T10:51:22.210" classname="sqrt">
      <properties><property name="backend" value="wrong"/><property name="reruns" value="left out"/><property name="unguarded" value="y"/><property name="y_margin" value="0.0311"/></properties>
    </testcase>
  </testsuite>
</testsuites>
